"""Python's operators and truth tests, on any mix of traced values, containers and the user's own objects."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.errors import AliasError, UnsupportedError
from tostatic_runtime.ir import Kind
from tostatic_runtime.ops.operands.operand import kind_of
from tostatic_runtime.ops.operands.queries import dtype_of
from tostatic_runtime.ops.primitives.purity import HOST_CALL

from ..boundary.environment import current_environment, environment_of
from ..boundary.host import tested_on_host
from ..boundary.roles import Role, exact_value, is_library_class, role_of
from ..control.branches import as_condition, cases, each_case, if_
from ..joining.views import JoinedView
from ..prelude import basics
from ..state.arrays import Traced, handle
from ..state.exceptions import CaughtError
from ..state.journal import CONTAINERS, SEQUENCES
from ..state.storage import new, storage_of, will_write
from ..state.text import Text
from ..state.trace import current
from ..state.values import MISSING, Opaque, ScalarUnion, TaggedUnion
from . import calls, items, printing, sequences, tables, unions
from .classes import class_attribute
from .errors import ErrorClass
from .exposure import will_change, will_compare, will_dispatch_on, will_read
from .iteration import Cursor, Indexed, StagedGenerator, StagedRange, list_of, negation
from .operands import call_on_operands, holds_traced
from .provenance import adopted, holds_instance, refuse_if_outer
from .scalar_identity import are_identical, is_run_time_number

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_ARITHMETIC += ["lshift", "rshift", "and_", "or_", "xor"]
BINARY_OPERATORS = [*_MIRRORED, *_ARITHMETIC, *(f"i{name.rstrip('_')}" for name in _ARITHMETIC)]
UNARY_OPERATORS = ["neg", "pos", "invert"]


def truth(value: Any) -> bool | Traced:
    return as_condition(value) if isinstance(value, bool | Traced | ScalarUnion) else _truth_of_object(value)


@each_case
def _truth_of_object(value: Any) -> bool | Traced:
    if isinstance(value, bool | Traced):
        return as_condition(value)
    if method := calls.special_method(value, "__bool__") or calls.special_method(value, "__len__"):
        return as_condition(method())
    sequences.check_readable(value)
    value = tables.rows_of(value) if tables.is_table(value) else value
    if isinstance(value, Indexed) or sequences.has_segment(value):
        return as_condition((value.length() if isinstance(value, Indexed) else sequences.length(value)) > 0)
    if hasattr(type(value), "__len__") or hasattr(type(value), "__bool__"):
        refuse_if_outer(value, "tested")
    return printing.is_not_empty(value) if isinstance(value, Text) else bool(value)


def binary(name: str) -> Callable[[Any, Any], Any]:
    """The operator with this name in the `operator` module, which may be an in-place one."""
    function, stem = getattr(operator, name), name.rstrip("_")
    in_place = name.startswith("i")
    plain = stem[1:] if in_place else stem
    reflected = _MIRRORED.get(plain, f"r{plain}")

    def apply(a: Any, b: Any) -> Any:
        if type(a) in (int, float) and type(b) in (int, float):
            return function(a, b)
        tries = [(a, plain, b), *_reflection(a, b, reflected, compares=plain in _MIRRORED)]
        tries = tries[::-1] if _goes_first(b, a, reflected) else tries
        for owner, method, other in [*[(a, stem, b)] * in_place, *tries]:
            user = calls.special_method(owner, f"__{method}__")
            if user and (result := user(other)) is not NotImplemented:
                return result
        if plain == "ne" and calls.special_method(a, "__eq__"):
            return negation(truth(binary("eq")(a, b)))
        if plain == "eq" and calls.special_method(a, "__eq__") and _cannot_compare(b, a):
            return is_(a, b)
        if isinstance(a, str | Text) and plain == "mod":
            return printing.percent_format(str(a) if isinstance(a, Text) else a, b)
        if isinstance(a, bytes) and plain == "mod" and isinstance(b, Traced):
            raise UnsupportedError("A run-time value is formatted as bytes.", "use a string.", values=(b.value,))
        if isinstance(a, Text) or isinstance(b, Text):
            return _on_text(apply, plain, a, b)
        if _is_array_operation(a, b, plain):
            return _on_arrays(function, a, b, in_place)
        return _on_objects(function, plain, a, b, in_place)

    on_cases = unions.operator_on_cases(plain, apply)

    return functools.partial(_in_place, on_cases) if in_place else on_cases


def _cannot_compare(b: Any, a: Any) -> bool:
    """Whether `b` has no answer either, once the user's own `__eq__` methods have declined."""
    is_plain = b is None or type(b) in (bool, int, float, str)
    return (is_plain and role_of(a) is Role.INSTANCE) or calls.special_method(b, "__eq__") is not None


def _goes_first(b: Any, a: Any, reflected: str) -> bool:
    """Whether `b` is of a subclass that overrides the reflected method, which Python then asks before `a`."""
    if type(a) is type(b) or not isinstance(b, type(a)) or is_library_class(type(b)):
        return False
    name = f"__{reflected}__"
    return reflected in _MIRRORED or class_attribute(type(b), name) is not class_attribute(type(a), name)


def _reflection(a: Any, b: Any, reflected: str, *, compares: bool) -> list[tuple[Any, str, Any]]:
    """The call of `b`'s reflected method, if it is made. NumPy makes it only for a class that asks for it."""
    is_numpys = a.kind is not Kind.WEAK and not a.tracking if isinstance(a, Traced) else isinstance(a, np.number)
    if not (is_numpys and calls.special_method(b, f"__{reflected}__")) or _is_preferred_to_numpy(type(b), a):
        return [(b, reflected, a)]
    if isinstance(b, int | float | complex) or _is_array_like(type(b)):
        return []
    if a.ndim and not compares:
        cause = f"NumPy would combine each element with the {type(b).__name__}, and make an array of objects."
        raise UnsupportedError(cause, f"set `__array_ufunc__ = None` in its class, so that `__{reflected}__` is used.")
    return [(b, reflected, a if compares else a.item())]


def _is_preferred_to_numpy(cls: type, array: Any) -> bool:
    if class_attribute(cls, "__array_ufunc__") is not MISSING:
        return True
    priority = class_attribute(cls, "__array_priority__")
    return priority is not MISSING and (kind_of(array) is Kind.SCALAR or bool(priority > 0))


def _is_array_like(cls: type) -> bool:
    is_sequence = all(class_attribute(cls, name) is not MISSING for name in ("__len__", "__getitem__"))
    return is_sequence or class_attribute(cls, "__array__") is not MISSING


def _in_place(apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A union of arrays stays the same union when it is written to, so the results of its cases need no join."""
    if not (isinstance(a, TaggedUnion) and all(map(_is_array, a.options)) and _is_number_or_array(b)):
        return apply(a, b)

    def write(array: Traced) -> None:
        apply(array, b)

    cases(a, write)
    return a


def _is_array(value: Any) -> bool:
    return isinstance(value, Traced) and value.kind is Kind.ARRAY


def _is_number_or_array(value: Any) -> bool:
    return all(map(unions.is_numeric, value.options if isinstance(value, TaggedUnion) else [value]))


def _on_text(apply: Callable[[Any, Any], Any], name: str, a: Any, b: Any) -> Any:
    """An operator on run-time text. All but concatenation and repetition need its characters during capture."""
    text, other = (a, b) if isinstance(a, Text) else (b, a)
    if name == "add" and isinstance(other, str | Text):
        return a + b
    is_count = isinstance(other, Traced) and other.kind is not Kind.ARRAY and other.type.is_integer
    if name == "mul" and (is_count or isinstance(other, int)):
        return printing.repeated(text, other)
    if name in ("eq", "ne") and printing.is_made_by_python(text) and isinstance(other, str | Text):
        return tested_on_host(getattr(operator, name), a, b)
    return apply(*(str(x) if isinstance(x, Text) else x for x in (a, b)))


def _is_array_operation(a: Any, b: Any, name: str) -> bool:
    if not (isinstance(a, Traced | np.ndarray | np.generic) or isinstance(b, Traced | np.ndarray | np.generic)):
        return False
    sequence, other = (a, b) if isinstance(a, (str, tuple, *SEQUENCES)) else (b, a)
    repeats = name == "mul" and isinstance(sequence, (str, tuple, *SEQUENCES)) and not isinstance(other, np.ndarray)
    return not (repeats and getattr(other, "kind", None) is not Kind.ARRAY)


def _on_arrays(function: Any, a: Any, b: Any, in_place: bool) -> Any:
    if in_place and isinstance(a, SEQUENCES):
        return _on_objects(function, function.__name__[1:], a, b, in_place)
    if not holds_traced([a, b]):
        for value in (a, b):
            will_compare(value) if function in (operator.eq, operator.ne) else will_read(value, "used as an array")
        return adopted(function(a, b))
    if function in (operator.eq, operator.ne) and (a is None or b is None):
        other = b if a is None else a
        if isinstance(other, Traced) and other.kind is Kind.SCALAR and not other.tracking:
            return function is operator.ne  # Python's bool
    operands = [handle(current().lift(x)) if isinstance(x, np.ndarray) else x for x in (a, b)]
    if all(x.kind is Kind.WEAK if isinstance(x, Traced) else not isinstance(x, np.generic) for x in operands):
        operands = list(map(_plain_number, operands))
    return call_on_operands(functools.partial(_on_operands, function, in_place), operands, {})


def _plain_number(value: Any) -> Any:
    """Python's operators take an `IntEnum` or another subclass as its base, where NumPy's would make it their own."""
    if isinstance(value, float):
        return float.__float__(value)
    return int.__int__(value) if isinstance(value, int) and type(value) is not bool else value


def _on_operands(function: Any, in_place: bool, a: Any, b: Any) -> Any:
    if function in (operator.pow, operator.ipow) and kind_of(a) is kind_of(b) is Kind.WEAK:
        # The type of a Python power depends on signs, so a number that has merely varied must keep to one.
        is_delicate = [x.value for x in (a, b) if isinstance(x, Traced) and not (x is a and type(b) is int)]
        current_environment().inputs.keep_nonnegative(
            is_delicate, or_constant=not isinstance(a, Traced) and a.real < 0 and dtype_of(b).kind == "f"
        )
    if function is operator.pow and isinstance(b, Traced) and _may_square_a_mask(a, b):
        powers = (functools.partial(ops.call_numpy, function, (a, n), {}) for n in (2, b))
        return if_(as_condition(b == 2), *powers, is_among_cases=True)
    result = NotImplemented if in_place and (a is None or isinstance(a, str)) else ops.call_numpy(function, (a, b), {})
    if result is not NotImplemented:
        return result
    for exact in (x for x in (a, b) if type(x).__module__ in ("fractions", "decimal")):
        cause = f"A run-time value is combined with a {type(exact).__name__}."
        blamed = tuple(x.value for x in (a, b) if isinstance(x, Traced))
        raise UnsupportedError(cause, "take `float` of that first.", values=blamed)
    if function in (operator.eq, operator.ne):
        return function is operator.ne
    for opaque in filter(_is_known_to_numpy, (a, b)):
        raise UnsupportedError(f"An array is combined with a {type(opaque).__name__}.", HOST_CALL)
    names = (repr(calls.invoke(type, x).__name__) for x in (a, b))
    raise TypeError(f"unsupported operand type(s) for {function.__name__}: {' and '.join(names)}")


def _is_known_to_numpy(value: Any) -> bool:
    """Whether NumPy's operators take an object that ours do not."""
    if role_of(value) is Role.INSTANCE:
        return _is_array_like(type(value)) or calls.special_method(value, "__array_ufunc__") is not None
    return type(value).__module__.startswith(("numpy.", "scipy."))


def _may_square_a_mask(base: Any, exponent: Traced) -> bool:
    """Whether this may be `bool_array ** 2`, which NumPy makes int8, while any other Python int gives int64."""
    is_python_int = exponent.kind is Kind.WEAK and exponent.dtype.kind == "i"
    return is_python_int and isinstance(base, Traced) and base.kind is Kind.ARRAY and base.dtype.kind == "b"


def _on_objects(function: Any, name: str, a: Any, b: Any, in_place: bool) -> Any:
    if name in ("eq", "ne") and {type(a), type(b)} in ({StagedRange}, {StagedRange, range}):
        return binary(name)(list_of(a), list_of(b))
    for value in (a, b):
        sequences.check_readable(value)
    if tables.is_table(a) or tables.is_table(b):
        if isinstance(a, set) and isinstance(b, set) and name in _MIRRORED:
            return tables.compare_sets(a, b, name)
        if isinstance(a, collections.Counter) and name in tables.COUNTER_OPERATORS and not in_place:
            return tables.combine_counts(a, b, name)
        if not (isinstance(a, set) and name in tables.SET_OPERATORS) or (in_place and name != "or"):
            sequences.require_plain(a if tables.is_table(a) else b)
        return tables.fill(a, b) if in_place else tables.call_method(a, tables.SET_OPERATORS[name], [b])
    if in_place and isinstance(a, SEQUENCES) and name == "add":
        items.call_method(a, "extend", [b], {})
        return a
    sequence, count = (b, a) if isinstance(a, Traced) else (a, b)
    if name == "mul" and isinstance(count, Traced) and not (in_place and isinstance(a, SEQUENCES)):
        if isinstance(sequence, str):
            return printing.repeated(sequence, count)
        sequences.require_room(sequence, count)
        repeated = calls.invoke(basics.repeated, sequence, count)
        return tuple(repeated) if isinstance(sequence, tuple) else repeated
    if (
        name in _MIRRORED
        and sequences.is_sequence(a)
        and isinstance(b, type(a))
        and (holds_traced([a, b]) or holds_instance([a, b]))
    ):
        return calls.invoke(basics.compare, a, b, function)
    for value in (a, b):
        if name in ("eq", "ne"):
            will_compare(value)
        elif name in _MIRRORED:
            will_read(value, "compared")
        else:
            will_dispatch_on(value, f"an operand of `{name}`")
    if in_place:
        will_write(a) if isinstance(a, CONTAINERS) else will_change(a)
    result = function(a, b)
    return new(result) if isinstance(result, CONTAINERS) else adopted(result)


def unary(name: str) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        method = calls.special_method(value, f"__{name}__")
        if not method:
            will_dispatch_on(value, f"an operand of `{name}`")
        return method() if method else adopted(getattr(operator, name)(value))

    return unions.operator_on_cases(name, apply)


@each_case
def is_(a: Any, b: Any) -> bool | Traced:
    trace = current()
    if is_run_time_number(a) or is_run_time_number(b):
        return are_identical(a, b)
    if a is not None and b is not None and a is not b and (isinstance(a, ErrorClass) or isinstance(b, ErrorClass)):
        return a == b  # type: ignore[no-any-return]
    if a is not b and isinstance(a, Opaque | CaughtError) and type(b) is type(a):  # a join may have renamed it
        return tested_on_host(operator.is_, a, b)
    if a is None or b is None or (type(a) is not type(b) and not (isinstance(a, Traced) and isinstance(b, Traced))):
        return a is b
    if role_of(a) is Role.VALUE:
        return exact_value(a) == exact_value(b) and environment_of(trace).are_identical(a, b)
    environment_of(trace).guard_identity(a)
    environment_of(trace).guard_identity(b)
    if a is b or not (isinstance(a, Traced) or id(a) in trace.storages):
        return a is b
    first, second = (x.buffer if isinstance(x, Traced) else storage_of(x) for x in (a, b))
    if (first is second and JoinedView not in map(type, (a, b))) or first.roots.isdisjoint(second.roots):
        return False
    if isinstance(a, Traced) and not (a.steps or b.steps) and None not in (a.buffer.identity, b.buffer.identity):
        return as_condition(handle(a.buffer.is_same(trace, b.buffer).value))
    raise AliasError("These two are one object on some paths only.", "compare their values, or keep a flag.")


@each_case
def in_(item: Any, container: Any) -> Any:
    if method := calls.special_method(container, "__contains__"):
        return truth(method(item))
    if printing.is_made_by_python(container):
        return tested_on_host(operator.contains, container, item)
    container = str(container) if isinstance(container, Text) else container
    if isinstance(container, Traced):
        return truth(call_on_operands(lambda wanted: ops.call_numpy(np.any, (container == wanted,), {}), [item], {}))
    sequences.check_readable(container)
    if sequences.is_sequence(container) and holds_instance([item, container]):
        return truth(calls.invoke(basics.contains, container, item))
    will_compare((item, *container) if sequences.is_sequence(container) and not holds_traced(item) else item)
    if tables.is_table(container):
        return truth(tables.contains(container, item))
    if sequences.is_sequence(container) and any(element is item for element in container):
        return True
    is_tensor_key = isinstance(item, Traced) and item.is_hashed_by_identity and isinstance(container, dict | set)
    if isinstance(container, range) and isinstance(item, Traced):
        offset = item - container.start
        return if_(
            truth(offset % container.step == 0),
            lambda: truth((offset // container.step >= 0) & (offset // container.step < len(container))),
            lambda: False,
        )
    is_unknown = holds_traced(item) or isinstance(item, ErrorClass)
    is_unknown = is_unknown or (holds_traced(container) and not isinstance(container, dict))
    if (is_unknown and not is_tensor_key) or isinstance(container, StagedGenerator | Cursor):
        return truth(calls.invoke(basics.contains, container, item))
    will_dispatch_on(container, "searched")
    return (str(item) if isinstance(item, Text) else item) in container
