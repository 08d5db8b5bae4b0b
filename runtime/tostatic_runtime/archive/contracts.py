"""What each op may be given. Descriptor rules take well-formed nodes on trust, so a file's are checked here first.

An op that is not listed, and has no `arity`, cannot be saved or loaded.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir import BOOL, INT, MAX_INT, REGISTRY, Attrs, Descriptor, Kind, Tracking
from ..ops.primitives.draws import GENERATORS, MAKERS
from ..ops.primitives.elementwise import UFUNCS
from ..ops.primitives.indexing import SLOT
from ..ops.primitives.purity import resolve

Operands = Sequence[Descriptor]
Rule = Callable[[Any, Operands], bool]  # whether an attribute suits the operands


@dataclass(frozen=True)
class Contract:
    """`operands` is a pattern over one letter for each: see `_letter`. N stands for any number or array."""

    operands: str
    attrs: Mapping[str, Rule] = field(default_factory=dict)
    optional: Mapping[str, Rule] = field(default_factory=dict)
    holds: Callable[..., bool] = lambda *operands, **attrs: True

    def fault(self, operands: Operands, attrs: Attrs) -> str | None:
        if not re.fullmatch(self.operands.replace("N", "[bisvm]"), "".join(map(_letter, operands))):
            return f"it cannot take ({', '.join(map(str, operands))})"
        rules = {**self.attrs, **self.optional}
        if not self.attrs.keys() <= attrs.keys() <= rules.keys():
            return f"its attributes are {list(self.attrs)}, not {list(attrs)}"
        for name, value in attrs.items():
            if not rules[name](value, operands):
                return f"`{name}` cannot be {value!r:.60}"
        return None if self.holds(*operands, **attrs) else f"its operands ({', '.join(map(str, operands))}) do not fit"


def _letter(x: Descriptor) -> str:
    """list, object, vector, matrix or higher, or without axes: bool, int64, any other scalar."""
    if x.kind in (Kind.LIST, Kind.OBJECT):
        return "l" if x.kind is Kind.LIST else "o"
    return "vm"[x.ndim > 1] if x.shape else {BOOL: "b", INT: "i"}.get(x.dtype, "s")


def _of_type(*types: type) -> Rule:
    return lambda value, _: isinstance(value, types)


def _one_of(*choices: Any) -> Rule:
    return lambda value, _: any(type(value) is type(choice) and value == choice for choice in choices)


def _each(rule: Rule) -> Rule:
    return lambda values, operands: type(values) is tuple and all(rule(value, operands) for value in values)


def _row(*rules: Rule) -> Rule:
    def fits(values: Any, operands: Operands) -> bool:
        is_row = type(values) is tuple and len(values) == len(rules)
        return is_row and all(rule(value, operands) for rule, value in zip(rules, values, strict=True))

    return fits


def _or_none(rule: Rule) -> Rule:
    return lambda value, operands: value is None or rule(value, operands)


def _is_integer(value: Any, _: Operands = ()) -> bool:
    return type(value) is int and -MAX_INT <= value <= MAX_INT


def _is_count(value: Any, _: Operands) -> bool:
    return _is_integer(value) and value >= 0


def _is_axis(value: Any, operands: Operands) -> bool:
    return _is_count(value, ()) and value < operands[0].ndim


def _is_operand(value: Any, operands: Operands) -> bool:
    return _is_count(value, ()) and value < len(operands)


_FLAG, _TEXT, _DTYPE = _of_type(bool), _of_type(str), _of_type(np.dtype)
_KIND, _SHAPE = _one_of(Kind.ARRAY, Kind.SCALAR, Kind.WEAK), _each(_or_none(_is_count))
_RESULTS, _AXIS = _each(_row(_KIND, _DTYPE, _SHAPE)), {"axis": _is_axis}
_FIELD = _row(_is_operand, _one_of("", "s", "r", "a", "%"), _TEXT)
is_text_template = _each(lambda part, operands: isinstance(part, str) or _FIELD(part, operands))


def _key_with(leading: int) -> Rule:
    """A basic index whose slots take all the operands after the `leading` ones."""
    is_bound: Rule = lambda bound, _: bound is None or bound == SLOT or _is_integer(bound)  # noqa: E731
    is_key = _each(lambda entry, _: (_row(*[is_bound] * 3) if type(entry) is tuple else is_bound)(entry, ()))

    def slots(key: tuple[Any, ...]) -> int:
        return sum(entry.count(SLOT) if type(entry) is tuple else entry == SLOT for entry in key)

    return lambda key, operands: is_key(key, ()) and slots(key) == len(operands) - leading


def _is_call_template(template: Any, operands: Operands) -> bool:
    tag, *parts = template
    if tag in ("operand", "value"):
        return len(parts) == 1 and (tag == "value" or _is_operand(parts[0], operands))
    return tag in ("list", "tuple", "slice") and all(_is_call_template(part, operands) for part in parts)


def _is_draw(method: Any, _: Operands) -> bool:
    is_safe = not method.startswith("_") and method != "set_state"  # NumPy indexes with a state's position unchecked
    return is_safe and any(inspect.isroutine(getattr(cls, method, None)) for cls in GENERATORS)


def _is_layout(layout: Any, _: Operands) -> bool:
    return layout is None or _is_count(layout, ()) or _each(_is_layout)(layout, ())


def _alike(*operands: Descriptor, **_: Any) -> bool:
    return len({(x.dtype, x.ndim) for x in operands}) == 1


def _of_kind(kinds: str) -> Callable[..., bool]:
    return lambda *operands, **_: all(x.dtype.kind in kinds for x in operands)


def _for_lapack(*operands: Descriptor, **_: Any) -> bool:
    return operands[0].dtype.char in "fdFD" and operands[0].dtype == operands[-1].dtype


def _integer_indices(leading: int) -> Callable[..., bool]:
    return lambda *operands, **_: _of_kind("iu")(*operands[leading:])


def _divides_its_norms(x: Descriptor, divisor: Descriptor, *, axes: tuple[int, ...]) -> bool:
    return x.dtype.kind == "f" and divisor.dtype.kind != "c" and divisor.ndim in (0, x.ndim - len(axes))


def _momentum_groups(*operands: Descriptor, decayed: tuple[bool, ...], **_: Any) -> bool:
    return len(operands) == 2 + 5 * len(decayed)


def _weak_only_without_axes(*operands: Descriptor, weak: bool = False) -> bool:
    return not (weak and any(x.shape for x in operands))


_ERROR: Rule = lambda error, _: isinstance(error, type) and issubclass(error, BaseException)  # noqa: E731
_UFUNC_NAMES = [ufunc.__name__ for ufunc in UFUNCS]
_ADD, _TRACKING, _LOWER = {"add": _FLAG}, {"tracking": _of_type(Tracking)}, {"lower": _FLAG}

_BY_NAMES = {
    "cast": Contract("N", {"dtype": _DTYPE, "kind": _KIND}, {"order": _one_of("C", "F", "K", "A")}),
    "detach track": Contract("N|l", _TRACKING),
    "overwrite": Contract("NN", holds=_alike),
    "part_of": Contract("N", {"imaginary": _FLAG}, holds=_of_kind("c")),
    "with_part": Contract("NN", {"imaginary": _FLAG}, holds=lambda x, part, **_: x.dtype.kind == "c"),
    "round_decimal": Contract("[bis][bis]"),
    "where": Contract("NNN"),
    "fresnel": Contract("N"),
    "polygamma": Contract("N", {"order": _is_count}),
    "matmul": Contract("NN"),
    # Shapes
    "size": Contract("N", _AXIS),
    "iota": Contract("[is]", holds=_of_kind("iu")),
    "broadcast reshape": Contract("N[is]*"),
    "sum_to": Contract("Ni*", holds=lambda x, *dims: len(dims) == x.ndim),
    "contiguous": Contract("N"),
    "transpose": Contract("N", {"axes": _each(_is_axis)}),
    "concatenate": Contract("[vm]+", _AXIS),
    # Indexing
    "index": Contract("N[is]*", {"key": _key_with(1)}, {"view": _FLAG}, _integer_indices(1)),
    "update": Contract("NN[is]*", {"key": _key_with(2)}, _ADD, _integer_indices(2)),
    "gather": Contract("[vm]N+", holds=_integer_indices(1)),
    "scatter": Contract("[vm]NN+", optional=_ADD, holds=_integer_indices(2)),
    "scatter_with": Contract("[vm]NN+", {"function": _one_of(*_UFUNC_NAMES)}, holds=_integer_indices(2)),
    "scatter_extreme": Contract("[vm]NN+", {"function": _one_of("maximum", "minimum")}, holds=_integer_indices(2)),
    "nonzero": Contract("[vm]"),
    "diagonal": Contract("m", optional={"writable": _FLAG}),
    # Reductions, scans, sorting and signals
    "sum prod max min": Contract("N", {"axes": _each(_is_axis)}),
    "norm": Contract("NN", {"axes": _each(_is_axis)}, holds=_divides_its_norms),
    "argmax argmin cumsum cumprod cummax cummin sort": Contract("N", _AXIS),
    "recurrence": Contract("NN", _AXIS, holds=_alike),
    "argsort": Contract("N", {**_AXIS, "algorithm": _or_none(_TEXT)}),
    "partition argpartition": Contract("NN", _AXIS, holds=_integer_indices(1)),
    "searchsorted": Contract("vN", {"side": _one_of("left", "right")}),
    "convolve": Contract("vv", {"mode": _one_of("full", "valid")}, holds=_alike),
    "windows": Contract("N[is]", _AXIS, holds=_integer_indices(1)),
    # Linear algebra
    "inv cholesky cofactors det slogdet svd svdvals qr expm": Contract("m", holds=_for_lapack),
    "eigh eigvalsh": Contract("m", _LOWER, holds=_for_lapack),
    "eigh_pencil": Contract("mm?", _LOWER, holds=_for_lapack),
    "solve_banded": Contract("mm", {"below": _is_count, "above": _is_count}, holds=_for_lapack),
    "solve": Contract("mm", holds=_for_lapack),
    "solve_triangular": Contract("mm", _LOWER, holds=_for_lapack),
    # Tensor arrays
    "list_new": Contract("", {"dtype": _DTYPE, "shape": _SHAPE, "kind": _KIND}),
    "list_length list_stack": Contract("l"),
    "list_concatenate list_sizes": Contract("l", holds=lambda items: items.ndim > 0),
    "list_has list_get list_drop": Contract("li"),
    "list_put": Contract("liN"),
    # Effects, and calls of registered functions
    "print": Contract(".*", {"template": is_text_template, "stream": _one_of("stdout", "stderr"), "flush": _FLAG}),
    "check": Contract(
        "b.*", {"error": _ERROR, "message": _or_none(lambda text, operands: is_text_template(text, operands[1:]))}
    ),
    "generic": Contract(
        "(N|l)*", {"function": lambda name, _: bool(resolve(name)), "template": _is_call_template, "results": _RESULTS}
    ),
    "draw": Contract(
        "o(N|l)*",
        {"method": _is_draw, "template": lambda call, xs: _is_call_template(call, xs[1:]), "results": _RESULTS},
    ),
    "new_generator": Contract("N*", {"maker": _one_of(*MAKERS), "template": _is_call_template}),
    "custom": Contract(
        "N*",
        {
            "name": _TEXT,
            "attributes": _each(_row(_TEXT, lambda *_: True)),
            "inputs": _each(_is_layout),
            "outputs": _each(_is_layout),
            "like": _or_none(_each(_row(_DTYPE, _is_count, _FLAG))),
        },
    ),
    "merged_momentum": Contract(
        "[bis]{2}(NNN[bis]{2})*", {"nesterov": _FLAG, "decayed": _each(_FLAG)}, holds=_momentum_groups
    ),
}

CONTRACTS = {
    **{name: Contract("N" * op.arity) for name, op in REGISTRY.items() if op.arity},
    **{u.__name__: Contract("N" * u.nin, optional={"weak": _FLAG}, holds=_weak_only_without_axes) for u in UFUNCS},
    **{name: contract for names, contract in _BY_NAMES.items() for name in names.split()},
}
