"""Dispatches a call of a NumPy function to its composition, or else to the generic op."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ConversionError
from ..operands.dispatch import NO_VALUE, Composition, NotComposed, composes_calls, composition_of, unbound
from ..primitives.generic import call_generic
from .basics import accumulate_into, store
from .wording import in_numpys_words


@composes_calls
def _compose(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function, operands = unbound(fn, args)
    composition = composition_of(function)
    if composition is not None:
        try:
            if composition.takes(operands, kwargs):
                return composition.run(*operands, **kwargs)
            return _call_respelled(composition, function, operands, kwargs)
        except NotComposed:
            if getattr(function, "__module__", None) == "_operator":  # there is no generic op for these
                raise
        except ConversionError:
            raise
        except (ValueError, IndexError, TypeError) as error:
            raise in_numpys_words(error, function, operands, kwargs) from None
    return call_generic(fn, args, kwargs)


def _call_respelled(composition: Composition, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call with the extra arguments by name, less those that only repeat a default, and see to `out`."""
    try:
        parameters = inspect.signature(fn).parameters
    except ValueError:
        parameters = inspect.Signature().parameters
    extra = args[composition.positional :]
    names = [p.name for p in parameters.values() if p.kind < p.VAR_POSITIONAL][composition.positional :]
    named = dict(zip(names, extra, strict=False))
    if len(named) < len(extra) or named.keys() & kwargs.keys():
        raise NotComposed
    named.update(kwargs)
    out = named.pop("out", None)
    given = {
        name: value
        for name, value in named.items()
        if composition.takes((), {name: value}) or not _is_default(value, parameters.get(name))
    }
    if not composition.takes((), given):
        raise NotComposed
    if out is None:
        return composition.run(*args[: composition.positional], **given)
    return _run_into(out, composition, args[: composition.positional], given)


def _run_into(out: Any, composition: Composition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if "dtype" not in (composition.keywords or ()):
        return store(out, composition.run(*args, **kwargs), exact_shape=True)
    bound = inspect.signature(composition.run).bind(*args, **kwargs)

    def run(dtype: Any) -> Any:
        bound.arguments["dtype"] = dtype
        return composition.run(*bound.args, **bound.kwargs)

    return accumulate_into(out, run, bound.arguments.get("dtype"))


def _is_default(value: Any, parameter: inspect.Parameter | None) -> bool:
    default = None if parameter is None else parameter.default
    return value is NO_VALUE or value is default or (isinstance(value, str | int | float) and value == default)
