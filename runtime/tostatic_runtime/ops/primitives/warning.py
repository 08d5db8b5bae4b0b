"""The warnings that a library's function gives, where a composition has taken the place of that function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import Op, Schema, Tracking, active
from ...ir.op import any_error
from ...tracebacks import Source, caller_at, calling_line
from ..operands.operand import Operand
from ..operands.queries import tracking_of
from .conversion import detach
from .filters import FILTERS, Filters, applied, traced_filters
from .generic import Template, filler, is_call_template, template_of
from .purity import public_name, resolve


def _kernel(
    *operands: Any, function: str, template: Template, filters: Filters = (), source: Source | None = None
) -> tuple[()]:
    args, kwargs = filler(template)([np.copy(x) if isinstance(x, np.ndarray) else x for x in operands])
    with applied(filters):
        caller_at(source or calling_line())(resolve(function), args, dict(kwargs))
    return ()


# Calls a pure function, named as for `generic`, only so that it gives its own warnings.
warnings_of = Op(
    "warnings_of",
    _kernel,
    lambda *_, **__: (),
    raises=any_error,  # a filter of the caller's may turn a warning into an error
    effect=True,
    many=True,
    warns=True,
    named_by="function",
    schema=Schema("N*", {"function": lambda name, _: bool(resolve(name)), "template": is_call_template}, FILTERS),
)


def warn_once_as(fn: Any, args: Sequence[Any], *, like: Warning) -> None:
    """The same for a warning that every call gives. A program gives it once in a run, so that loops stay quick."""
    warn_as(fn, args, {}, like=like, when=active.tracer.is_first_pass() if active.tracer else True)


def warn_as(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, like: Warning, when: Any = True) -> None:
    """Give the warnings of `fn(*args, **kwargs)`, which are `like` this one and come only `when` this holds."""
    function, tracer = public_name(fn, kwargs), active.tracer
    if tracer and tracer.hides(like):
        return
    operands: list[Any] = []
    template = template_of((tuple(args), tuple(kwargs.items())), operands, function)

    def call() -> None:
        data = (
            detach(x, tracking=min(tracking_of(x), Tracking.TENSOR)) if isinstance(x, Operand) else x for x in operands
        )
        warnings_of(*data, function=function, template=template, **traced_filters())

    if tracer and isinstance(when, Operand):
        tracer.only_if(when, call)
    elif when:
        call()
