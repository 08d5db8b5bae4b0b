"""A few numbers from a `Generator`, through the C functions behind its methods.

The stream is the method's own. Another kind of generator, or a parameter that may be invalid, goes to the method.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .....ir import BOOL, FLOAT, INT, Node, Value, sizes
from .....ops.primitives.draws import draw
from .....ops.primitives.generic import filler
from ...ir.arrays import LazyArray
from ...ir.expressions import Condition, Expr, all_of, apply, as_expr, converted, immediate
from ...machine import Machine
from ..host import fall_back_on_host, for_host
from ..scope import BlockScope
from .registry import rule

_MOST_NUMBERS = 1024  # Beside more, a call into Python costs little, and it lets the GIL go.
# For each method: its C function, and its parameters with their defaults.
_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "random": ("random_standard_uniform", {}),
    "standard_normal": ("random_standard_normal", {}),
    "standard_exponential": ("random_standard_exponential", {}),
    "exponential": ("random_exponential", {"scale": 1.0}),
    "normal": ("random_normal", {"loc": 0.0, "scale": 1.0}),
    "lognormal": ("random_lognormal", {"mean": 0.0, "sigma": 1.0}),
    "uniform": ("random_uniform", {"low": 0.0, "high": 1.0}),
    "integers": ("random_bounded_uint64_fill", {"low": None, "high": None}),
}


def _has_sampler(node: Node, machine: Machine) -> bool:
    if node.attrs["method"] not in _SAMPLERS or len(node.outputs) != 1 or (parameters := _parameters(node)) is None:
        return False
    type, is_integers = node.output.type, node.attrs["method"] == "integers"
    is_small = sizes.is_static(type.shape) and 0 < math.prod(type.shape) <= _MOST_NUMBERS  # type: ignore[operator]
    fits = all(_is_number(x, "i" if is_integers else "if") for x in parameters)
    is_exported = machine.has_routine(_SAMPLERS[node.attrs["method"]][0], type.dtype)
    return is_small and fits and is_exported and type.dtype == (INT if is_integers else FLOAT)


def _parameters(node: Node) -> list[Any] | None:
    """Numbers and IR values, in the order of the C function. None if it has options, or a size that may vary."""
    defaults = _SAMPLERS[node.attrs["method"]][1]
    args, kwargs = filler(node.attrs["template"])(node.inputs[1:])
    given = defaults | dict(zip([*defaults, "size"], args, strict=False)) | dict(kwargs)
    size = given.pop("size", None)
    if len(args) > len(defaults) + 1 or given.keys() != defaults.keys() or np.asarray(size or 0).dtype != INT:
        return None
    return [0, given["low"]] if given.get("high", 0) is None else [*given.values()]


def _is_number(x: Any, kinds: str) -> bool:
    type = x.type if isinstance(x, Value) else np.asarray(x)
    return not type.shape and type.dtype.kind in kinds and type.dtype.char not in "eg"


@rule(draw, when=_has_sampler)
def _draw(scope: BlockScope, node: Node) -> list[LazyArray]:
    builder, type, method = scope.builder, node.output.type, node.attrs["method"]
    for_host(scope, node.inputs, "NumPy needs it")
    given = [scope.scalar(x) if isinstance(x, Value) else immediate(x, type.dtype) for x in _parameters(node) or ()]
    numbers, are_valid = _sampler_arguments(method, [converted(x, type.dtype) for x in given])
    result, options = scope.new_array(type.dtype, type.shape), {"routine": _SAMPLERS[method][0]}
    arguments = result, scope.array(node.inputs[0]), *map(builder.let, [as_expr(are_valid), *numbers])
    is_drawn = scope.intrinsic("draw", BOOL, *arguments, options=options, writes=[result.buffer])
    fall_back_on_host(scope, node, result, unless=is_drawn)
    return [result]


def _sampler_arguments(method: str, numbers: list[Expr]) -> tuple[list[Expr], Condition]:
    """What the C function takes, which for two bounds is a start and a width; and whether the last is surely valid."""
    if method == "integers":
        low, high = numbers
        return [low, apply("subtract", apply("subtract", high, low), 1)], apply("less", low, high)
    if method == "uniform":
        numbers = [numbers[0], apply("subtract", numbers[1], numbers[0])]
    if not numbers:
        return numbers, True
    return numbers, all_of(apply("greater", numbers[-1], immediate(0, FLOAT)), apply("less", numbers[-1], _INFINITY))


_INFINITY = immediate(math.inf, FLOAT)
