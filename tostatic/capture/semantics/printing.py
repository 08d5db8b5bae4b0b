"""Formatting and `print`."""

from __future__ import annotations

import enum
import functools
import math
import operator
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from string import Formatter
from typing import Any

from tostatic_runtime.eager.tensor import device_note
from tostatic_runtime.ir import FLOAT, OBJECT, Kind, Tracking
from tostatic_runtime.ops.primitives.effects import formatted, print_

from ..boundary.environment import current_environment
from ..boundary.host import tested_on_host, text_operands
from ..boundary.leaving import shows_outer
from ..boundary.roles import Role, role_of
from ..control.branches import cases, require
from ..control.host_calls import call_observer
from ..joining.patterns import ListSegment
from ..joining.scalars import in_type
from ..state.arrays import Traced, handle
from ..state.exceptions import CaughtError
from ..state.forms import container_parts
from ..state.storage import will_read
from ..state.text import Deferred, Text, characters, concatenate, text_now, traced_field
from ..state.trace import current
from ..state.values import Opaque, Poison, ScalarUnion, TaggedUnion
from . import calls, sequences, tables
from .array_types import by_tracking
from .errors import ErrorClass, text_of
from .iteration import StagedRange, list_of
from .operands import holds_traced
from .provenance import adopted, is_outer_data
from .replacements import loads_attributes
from .unions import by_value

_GIVE_TEXT = {"join", "upper", "lower", "title", "capitalize", "strip", "lstrip", "rstrip", "replace", "zfill"}
_GIVE_TEXT |= {"ljust", "rjust", "center", "removeprefix", "removesuffix"}
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), dict: ("{", "}")}
_VIEWS = {type(getattr(cls(), view)()) for cls in (dict, OrderedDict) for view in ("keys", "values", "items")}


def field(value: Any, conversion: str = "", spec: Any = "") -> Any:
    """One `{value!conversion:spec}` of an f-string."""
    return cases(_formatted_alike(value, conversion, str(spec)), lambda each: _field(each, conversion, str(spec)))


def _formatted_alike(value: Any, conversion: str, spec: str) -> Any:
    """A union of real numbers as one, if all of them give the same text."""
    if not isinstance(value, ScalarUnion) or value.promoted.dtype.kind not in "iuf":
        return value
    if conversion in ("", "%") and spec.endswith(tuple("eEfFgG%")):
        return handle(in_type(value, FLOAT))
    return value if conversion in ("r", "a") else by_value(value)


def _array_field(array: Traced, conversion: str, spec: str) -> Any:
    def plain() -> Any:
        return traced_field(array, conversion, spec)

    def of_tensor() -> Any:
        return concatenate(["Tensor(", traced_field(array, "s", ""), f"{device_note(array._device)})"])

    shows_class = conversion in ("r", "a") and array.kind is not Kind.WEAK
    return by_tracking(array, Tracking.TENSOR, of_tensor, plain) if shows_class else plain()


def _field(value: Any, conversion: str, spec: str) -> Any:
    if isinstance(value, Traced):
        return _array_field(value, conversion, spec)
    if isinstance(value, CaughtError | ErrorClass):
        return text_of(value, conversion, spec)
    if isinstance(value, StagedRange) and not spec:
        return _deferred(_range_text, *value.bounds)
    if isinstance(value, Text) and not spec and conversion in ("", "s"):
        return value
    if sequences.has_segment(value) or tables.is_table(value) or isinstance(value, Text):
        return _formatted_on_host(value, conversion, spec)
    if type(value) in _BRACKETS and not spec:
        return _container_text(value)
    if type(value) in _VIEWS and not spec:
        return text(type(value).__name__, "(", field(list_of(value), "r"), ")")
    if type(value) is frozenset and value and not spec:
        return text("frozenset({", join(", ", [field(member, "r") for member in value]), "})")
    for name in _text_methods(type(value), conversion, spec):
        if method := calls.special_method(value, name):
            return method(spec) if name == "__format__" else field(method(), "", spec)
    if isinstance(value, BaseException) and not current_environment().holds(value):
        return _exception_text(value, conversion, spec)
    if id(value) in current().storages or container_parts(value) or shows_outer(current(), value):
        return _formatted_on_host(value, conversion, spec)
    return text_now(((0, conversion, spec),), [value])


def _text_methods(cls: Any, conversion: str, spec: str) -> list[str]:
    """The methods that Python tries in turn. One of a built-in base, such as `float.__format__`, ends the search."""
    names = ["__format__", "__str__", "__repr__"][{"": 0, "s": 1}.get(conversion, 2) :]
    if spec and not conversion and cls.__format__ not in (object.__format__, enum.Enum.__format__):
        return names[:1]
    return names if cls.__str__ is object.__str__ else names[:-1] or names


def _exception_text(error: BaseException, conversion: str, spec: str) -> Any:
    cls: Any = type(error)
    if conversion == "r" and cls.__repr__ is BaseException.__repr__ and not spec:
        return text(cls.__name__, "(", join(", ", [field(arg, "r") for arg in error.args]), ")")
    if conversion in ("", "s") and cls.__str__ in (BaseException.__str__, KeyError.__str__) and not spec:
        if len(error.args) == 1:
            return field(error.args[0], "r" if isinstance(error, KeyError) else "s")
        return field(error.args, "s") if error.args else ""
    return _formatted_on_host(error, conversion, spec)


def _formatted_on_host(value: Any, conversion: str, spec: str) -> Text:
    """Text that only Python can make, from an object that is rebuilt on each call, as it is now."""
    if isinstance(value, Text):
        return _deferred(formatted, value, conversion, spec)
    (made,) = call_observer(formatted, (value, conversion, spec), {}, [OBJECT], lambda result: [result])
    return Text(((0, "", ""),), (Opaque(made, str),))


def _range_text(*bounds: int) -> str:
    return repr(range(*bounds))


def _deferred(make: Callable[..., str], *args: Any) -> Text:
    return Text(((0, "", ""),), (Deferred(make, args),))


def _container_text(container: Any) -> Any:
    will_read(container)
    if isinstance(container, dict):
        items = [text(field(key, "r"), ": ", field(value, "r")) for key, value in container.items()]
    else:
        items = [field(item, "r") for item in container]
    opening, closing = _BRACKETS[type(container)]
    lone_comma = "," * (type(container) is tuple and len(items) == 1)
    return text(opening, join(", ", items), lone_comma, closing)


def text(*pieces: Any) -> Any:
    """The pieces of an f-string, put together."""
    if sum(isinstance(piece, TaggedUnion) for piece in pieces) > 2:  # too many combinations to stage each
        return _deferred(str.join, "", pieces)
    for k, piece in enumerate(pieces):
        if isinstance(piece, TaggedUnion | Poison):
            return cases(piece, lambda option, k=k: text(*pieces[:k], option, *pieces[k + 1 :]))  # type: ignore[misc]
    return concatenate(pieces)


def join(separator: str | Text, pieces: Any) -> Any:
    return text(*[part for piece in pieces for part in (separator, piece)][1:])


def print_values(*values: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: bool = False) -> None:
    for name, given in (("sep", sep), ("end", end)):
        if not isinstance(given, str | Text | TaggedUnion | Poison | None):
            raise TypeError(f"{name} must be None or a string, not {calls.invoke(type, given).__name__}")
    if any(isinstance(value, ListSegment) for value in values) or (
        file is not None and file is not calls.invoke(getattr, sys, "stderr")
    ):
        call_observer(print, values, {"sep": sep, "end": end, "file": file, "flush": flush})
        return
    line = text(
        join(" " if sep is None else sep, [field(value, "s") for value in values]), "\n" if end is None else end
    )

    def emit(line: Any) -> None:
        template = line.template if isinstance(line, Text) else (line,)
        print_(
            *text_operands(line),
            template=template,
            stream="stdout" if file is None else "stderr",
            flush=bool(flush),
        )

    cases(line, emit)


def call_string_method(string: str | Text, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name == "format":
        return _format_method(characters(string), args, kwargs)
    if name == "format_map":
        return _format_method(characters(string), (), *args)
    if name == "join":
        args = [tuple(list_of(args[0]))]
        if not sequences.has_segment(args[0]):
            _require_strings(args[0])
            return join(string, args[0])
    is_unknown = holds_traced(args) or any(isinstance(value, Text) for value in [string, *args])
    if is_unknown and name in _GIVE_TEXT and not kwargs:
        return _deferred(getattr(str, name), string, *args)
    if name in ("startswith", "endswith") and is_made_by_python(string):
        return tested_on_host(getattr(str, name), string, *args)
    return adopted(
        getattr(characters(string), name)(*(str(arg) if isinstance(arg, Text) else arg for arg in args), **kwargs)
    )


def _require_strings(pieces: Sequence[Any]) -> None:
    for k, piece in enumerate(pieces):
        if not isinstance(piece, str | Text | TaggedUnion | Poison):
            cls = calls.invoke(type, piece)
            name = f"numpy.{cls.__name__}" if cls.__module__ == "numpy" else cls.__name__
            raise TypeError(f"sequence item {k}: expected str instance, {name} found")


def is_not_empty(string: Text) -> bool | Traced:
    if any(part if isinstance(part, str) else isinstance(string.operands[part[0]], Traced) for part in string.template):
        return True
    return tested_on_host(bool, string)


def is_made_by_python(value: Any) -> bool:
    """Whether it is text that no constant could settle during capture, such as the message of an error."""
    return isinstance(value, Text) and not all(isinstance(operand, Traced) for operand in value.operands)


def repeated(string: str | Text, count: Any) -> Text:
    return _deferred(operator.mul, string, count)


def _position(number: str, earlier: list[str]) -> int:
    """Which argument a field takes. `earlier` has the numbers of the fields so far: all given, or all empty."""
    if earlier and bool(number) != bool(earlier[0]):
        ways = ["automatic field numbering", "manual field specification"]
        raise ValueError("cannot switch from {} to {}".format(*(ways if number else ways[::-1])))
    earlier.append(number)
    return int(number) if number else len(earlier) - 1


def _format_method(layout: str, args: Sequence[Any], kwargs: Mapping[str, Any], earlier: Any = None) -> Any:
    """`layout.format(*args, **kwargs)`."""
    pieces, earlier = [], [] if earlier is None else earlier
    for literal, name, spec, conversion in Formatter().parse(layout):
        pieces.append(literal)
        if name is not None:
            first, rest = re.fullmatch(r"([^.[]*)(.*)", name).groups()  # type: ignore[union-attr]
            is_named = first and not first.isdigit()
            value = calls.invoke(operator.getitem, kwargs, first) if is_named else args[_position(first, earlier)]
            for attribute, key in re.findall(r"\.([^.[]+)|\[([^]]+)]", rest):
                value = (
                    calls.invoke(getattr, value, attribute)
                    if attribute
                    else calls.invoke(operator.getitem, value, int(key) if key.isdigit() else key)
                )
            spec = _format_method(spec, args, kwargs, earlier) if spec and "{" in spec else spec or ""
            pieces.append(field(value, conversion or "", spec))
    return text(*pieces)


def percent_format(layout: str, values: Any) -> Any:
    """`layout % values`."""
    remaining = list(values) if isinstance(values, tuple) else [values]

    def take() -> Any:
        if not remaining:
            raise TypeError("not enough arguments for format string")
        return remaining.pop(0)

    pieces = re.split(r"(%(?:\([^)]*\))?[-+ #0]*(?:\*|\d*)(?:\.(?:\*|\d*))?[hlL]?.?)", layout)
    for k in range(1, len(pieces), 2):
        name, spec = re.fullmatch(r"%(?:\((.*)\))?(.*)", pieces[k]).groups()  # type: ignore[union-attr]
        if not re.search("[a-zA-Z%]", spec):
            raise ValueError("incomplete format")
        if spec == "%":
            pieces[k] = "%"
            continue
        spec = re.sub(r"\*", lambda _: str(operator.index(take())), spec)
        value = take() if name is None else calls.invoke(operator.getitem, values, name)
        if spec[-1] in "sra" and not (isinstance(value, Traced) and spec[1:]):
            pieces[k] = cases(field(value, spec[-1]), functools.partial(_padded, spec[:-1]))
        else:
            pieces[k] = cases(_formatted_alike(value, "%", spec), functools.partial(_percent_field, f"%{spec}"))
    if remaining and not (isinstance(values, Mapping) or calls.special_method(values, "__getitem__")):
        raise TypeError("not all arguments converted during string formatting")
    return text(*pieces)


def _padded(flags: str, string: str | Text) -> Any:
    if not flags:
        return string
    return _deferred(operator.mod, f"%{flags}s", string) if isinstance(string, Text) else f"%{flags}s" % string


def _percent_field(spec: str, value: Any) -> Any:
    if role_of(value) is Role.INSTANCE or is_outer_data(value):  # Python would ask it for a number
        value = calls.invoke(float if spec[-1] in "eEfFgG" else int, value)
    if not isinstance(value, Traced):
        return spec % (value,)
    if spec[-1] in "diu" and value.dtype.kind == "f" and not value.ndim:  # it fails here, not where the text is used
        require(value == value, ValueError, "cannot convert float NaN to integer")
        require(abs(value) != math.inf, OverflowError, "cannot convert float infinity to integer")
    return traced_field(value, "%", spec)


@loads_attributes(Text)
def _text_attribute(text: Text, name: str) -> Any:
    if name == "__class__":
        return str
    return functools.partial(_text_method, text, name) if callable(getattr(str, name)) else NotImplemented


def _text_method(text: Text, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call_string_method(text, name, args, kwargs)
