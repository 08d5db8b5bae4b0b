"""Random draws. Each calls a method of a real generator, so the stream is the one that eager code gets.

`template` and `results` are as for the generic op. A draw that `gives_state` has one more operand, a number of bytes,
and one more result: the generator's state before it, or an empty array if that would take more. `redraw` makes the
same numbers from such a state, and has no effect.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...errors import GradientError, HostCallCure, UnsupportedError
from ...ir import INT, OBJECT, ComplexRule, Descriptor, Errors, Kind, Node, Op, Schema, Value, conform, sizes
from ...ir.schema import Operands, one_of
from .generator_states import draw_with_state, generator_at
from .generic import Result, Template, are_results, exact_test, filler, is_call_template, leaves_of, matches_prediction

MAKERS: dict[str, Callable[..., Any]] = {
    "Generator": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Random": random.Random,
}
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

# Those that belong to the process. The last is behind initial weights and dropout.
STREAMS: dict[str, Any] = {
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "python": random.random.__self__,  # type: ignore[attr-defined]
    "layers": np.random.default_rng(),
}

STATE = Descriptor(Kind.ARRAY, np.dtype(np.uint8), (0,))

_TAKE_ONLY_SIZES = {"random", "random_sample", "rand", "randn", "standard_normal", "standard_exponential"}
# What a method raises for a bad parameter, besides ValueError.
_FURTHER_ERRORS: dict[str, Errors] = {
    "multivariate_normal": (np.linalg.LinAlgError,),
    "set_state": (IndexError, OverflowError, TypeError),
    "seed": (TypeError,),
    **dict.fromkeys(["uniform", "lognormvariate", "vonmisesvariate", "getrandbits", "setstate"], (OverflowError,)),
    **dict.fromkeys(["expovariate", "paretovariate", "weibullvariate"], (ZeroDivisionError, OverflowError)),
}


def _call(function: Callable[..., Any], template: Template, operands: Sequence[Any]) -> Any:
    args, kwargs = filler(template)([x.copy() if isinstance(x, np.ndarray) else x for x in operands])
    return function(*args, **dict(kwargs))


def _draw(generator: Any, *operands: Any, **attrs: Any) -> Any:
    return _bind_draw(**attrs)(generator, *(x.copy() if isinstance(x, np.ndarray) else x for x in operands))


def _bind_draw(
    *, method: str, template: Template, results: Sequence[Result], gives_state: bool = False
) -> Callable[..., Any]:
    fill, is_exact = filler(template), exact_test(results[0]) if results else lambda drawn: False

    def run(generator: Any, *operands: Any) -> Any:
        args, kwargs = fill(operands)
        drawn = getattr(generator, method)(*args, **dict(kwargs))
        return (drawn,) if is_exact(drawn) else checked_draw(drawn, method, results)

    def run_with_state(generator: Any, *operands: Any) -> Any:
        return draw_with_state(generator, lambda source: run(source, *operands)[0], operands[-1])

    return run_with_state if gives_state else run


def checked_draw(drawn: Any, method: str, results: Sequence[Result]) -> tuple[Any, ...]:
    found = tuple(conform(drawn, kind) for kind, _, _ in results)
    if not all(map(matches_prediction, found, results)):
        cause = f"The type of what `{method}` draws depends on the data: now it is {drawn!r:.60}."
        raise UnsupportedError(cause, HostCallCure("use `ts.host_call`."))
    return found


def _infer_draw(
    *operands: Descriptor, results: Sequence[Result], gives_state: bool = False, **_: Any
) -> list[Descriptor]:
    results = [*results, (STATE.kind, STATE.dtype, (None,))] if gives_state else results
    return [Descriptor(k, dtype, tuple(sizes.fresh() if n is None else n for n in dims)) for k, dtype, dims in results]


def _draw_errors(node: Node) -> Errors:
    """Capture has tried the fixed arguments, so only an operand can be at fault."""
    method, operands = node.attrs["method"], node.inputs[1 : -1 if "gives_state" in node.attrs else None]
    if not operands or _only_sizes_vary(method, *filler(node.attrs["template"])(operands)):
        return ()
    return ValueError, *_FURTHER_ERRORS.get(method, ())


def _only_sizes_vary(method: str, args: Sequence[Any], kwargs: Sequence[tuple[str, Any]]) -> bool:
    """Whether the parameters are fixed numbers, which fit any size, and no size is negative."""
    named = dict(kwargs)
    shape = [named.pop("size", ()), args if method in _TAKE_ONLY_SIZES else ()]
    parameters = [*named.values(), *(() if method in _TAKE_ONLY_SIZES else args)]
    if method == "choice" or any(isinstance(x, Value | list | tuple) for x in parameters):
        return False
    lengths = [x.type.known for x in leaves_of(shape) if isinstance(x, Value)]
    return all(n is not None and sizes.is_nonnegative(n) for n in lengths)


def _no_gradient(*_: Any, method: str, **__: Any) -> NoReturn:
    raise GradientError(
        f"A draw of `{method}` has no gradient in this parameter: only a shift, a scale and a reordering have one.",
        "transform a standard draw with NumPy operations, or apply `ts.stop_gradient` to the parameter.",
    )


def _is_draw(method: Any, _: Operands) -> bool:
    return not method.startswith("_") and any(inspect.isroutine(getattr(cls, method, None)) for cls in GENERATORS)


def _is_draw_template(template: Any, operands: Operands) -> bool:
    return is_call_template(template, operands[1:])


def _fits_state(*operands: Descriptor, results: Sequence[Result], gives_state: bool = False, **_: Any) -> bool:
    return not gives_state or (len(results) == 1 and not operands[-1].shape and operands[-1].dtype == INT)


def _is_redraw(state: Descriptor, *operands: Descriptor, results: Sequence[Result], **_: Any) -> bool:
    return state.dtype == STATE.dtype and len(results) == 1


_ATTRIBUTES = {"method": _is_draw, "template": _is_draw_template, "results": are_results}

# `draw(generator, *operands)` has one result, or none if it only seeds.
draw = Op(
    "draw",
    _draw,
    _infer_draw,
    _no_gradient,
    on_complex=ComplexRule.ADJOINT,
    raises=_draw_errors,
    effect=True,
    many=True,
    bind=_bind_draw,
    schema=Schema("o(N|l)*", _ATTRIBUTES, {"gives_state": one_of(True)}, holds=_fits_state),
)

redraw = Op(
    "redraw",
    lambda state, *operands, **attrs: _draw(generator_at(state), *operands, **attrs),
    _infer_draw,
    _no_gradient,
    on_complex=ComplexRule.ADJOINT,
    raises=lambda node: (Exception,),  # only for a state or parameters that no draw has had
    many=True,
    schema=Schema("vN*", _ATTRIBUTES, holds=_is_redraw),
)

new_generator = Op(
    "new_generator",
    lambda *operands, maker, template: _call(MAKERS[maker], template, operands),
    lambda *_, **__: OBJECT,
    raises=lambda node: (ValueError, TypeError) if node.inputs else (),
    effect=True,
    schema=Schema("N*", {"maker": one_of(*MAKERS), "template": is_call_template}),
)
