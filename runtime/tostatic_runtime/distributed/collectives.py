"""Collectives as ops, and the functions that call them on arrays, numbers, Tensors and traced values.

The gradient that a rank gets is that of the sum of all the ranks' losses.

Each op also gives a ticket, its number among the job's collectives, and its gradient announces that ticket. So the
gradients of two collectives can never be taken for each other, where the ranks' backward passes reach different ones.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import FLOAT, INT, ComplexRule, Descriptor, Op, active, array, computed, weak
from ..ir.op import any_error
from ..ops import Operand
from ..ops.numpy.basics import as_size, astype, require, strong
from ..ops.primitives import reductions
from .world import Group, world

FORWARD = 0  # in the place of a ticket: this is no gradient


class ReduceOp(enum.StrEnum):
    """The `op=` of `all_reduce`. The strings do as well."""

    SUM = "sum"
    AVG = "mean"
    MAX = "max"
    MIN = "min"
    PROD = "prod"


_REDUCTIONS: dict[str, tuple[np.ufunc, Op]] = {
    "sum": (np.add, reductions.sum_),
    "max": (np.maximum, reductions.max_),
    "min": (np.minimum, reductions.min_),
    "prod": (np.multiply, reductions.prod),
}
_SYNONYMS = {"avg": "mean", "product": "prod"}


def _collective(
    name: str, exchange: Callable[..., Any], infer: Callable[[Descriptor], Descriptor], gradient: Callable[..., Any]
) -> Op:
    """An op from `(x, ticket of what it is the gradient of, any ranks)` to `(result, its own ticket)`."""

    def kernel(x: Any, gradient_of: int, *ranks: int, **attrs: Any) -> tuple[Any, int]:
        group, x = world(), np.asarray(x)
        options = [*(f"rank {rank}" for rank in ranks), *(f"{key}={value!r}" for key, value in attrs.items())]
        call = ", ".join([f"{x.dtype}{list(x.shape)}", *options])
        group.meet(f"{name}({call})" + f" for the gradient of collective {gradient_of}" * (gradient_of != FORWARD))
        return exchange(group, x, *ranks, **attrs), group.meetings

    def gradients(wanted: Any, g: Any, out: Any, x: Any, gradient_of: Any, *ranks: Any, **attrs: Any) -> list[Any]:
        return [gradient(g[0], *out, x, *ranks, **attrs), None, *(None for _ in ranks)]

    return Op(
        name,
        kernel,
        lambda x, *numbers, **attrs: (infer(x), weak(INT)),
        gradients,
        raises=any_error,
        effect=True,
        on_complex=ComplexRule.HOLOMORPHIC,
        communicates=True,
        many=True,
    )


def _summed(g: Any, ticket: Any) -> Any:
    return _all_reduce(g, ticket, op="sum")[0]


def _reduce_gradient(g: Any, out: Any, ticket: Any, x: Any, *, op: str) -> Any:
    total, rule = _summed(g, ticket), _REDUCTIONS[op][1].gradient
    if op == "sum":
        return total
    assert rule is not None
    return rule([True], total, out, _all_gather(x, ticket)[0], axes=(0,))[0][world().position]


def _broadcast_gradient(g: Any, out: Any, ticket: Any, x: Any, src: Any) -> Any:
    """Zeros with a history rather than None, so that every rank goes on to the same collectives, at any order."""
    return np.where(src == world().position, _summed(g, ticket), 0)


def _broadcast_kernel(group: Group, x: Any, src: int) -> Any:
    data = group.broadcast(x, src)
    return data if data.ndim else data[()]


_all_reduce = _collective(
    "all_reduce",
    lambda group, x, op: group.reduce(x, _REDUCTIONS[op][0]),
    lambda x: computed(x.dtype, x.shape),
    _reduce_gradient,
)
_all_gather = _collective(
    "all_gather",
    Group.gather,
    lambda x: array(x.dtype, (len(world().ranks), *x.shape)),
    lambda g, out, ticket, x: _summed(g, ticket)[world().position],
)
_broadcast = _collective("broadcast_from", _broadcast_kernel, lambda x: computed(x.dtype, x.shape), _broadcast_gradient)


def _barrier_kernel() -> tuple[()]:
    world().meet("barrier()")
    return ()


_barrier = Op("barrier", _barrier_kernel, lambda: (), raises=any_error, effect=True, many=True)

# A process keeps its rank, so a program holds it as a constant. This op marks such a program, which may not be saved.
_uses_rank = Op("get_rank", lambda: (), lambda: (), effect=True, many=True)
OPS = (_all_reduce, _all_gather, _broadcast, _barrier, _uses_rank)
NOT_PORTABLE = (
    "This depends on the ranks of the running job, which a file cannot hold.",
    "do it outside the function, and pass in the result.",
)


def _fixed(number: int) -> int:
    if active.tracer is not None:
        _uses_rank()
    return number


def get_rank() -> int:
    """This process's number, from 0."""
    return _fixed(world().position)


def get_world_size() -> int:
    """How many ranks the job has: 1 without `mpiexec`."""
    return _fixed(len(world().ranks))


def init_parallel_env() -> None:
    """Join the job now. Otherwise the first call that needs it does."""
    world()


def barrier() -> None:
    """Wait until every rank is here."""
    _barrier()


def _numbers(x: Any, function: str) -> Any:
    if not isinstance(x, Operand | np.ndarray | np.generic | int | float | complex | list | tuple):
        raise TypeError(f"{function} takes an array, a Tensor or a number, not a {type(x).__name__}")
    return strong(x)


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The elementwise "sum", "mean", "max", "min" or "prod" of every rank's `x`, which is left as it was.

    The dtype is kept, but a sum of booleans is int64 and a mean of integers is float64.
    """
    name = _SYNONYMS.get(str(op).lower(), str(op).lower())
    if name not in (*_REDUCTIONS, "mean"):
        raise ValueError(f"the op of all_reduce is 'sum', 'mean', 'max', 'min' or 'prod', not {op!r}")
    x = _numbers(x, "all_reduce")
    if name != "mean":
        return _all_reduce(astype(x, INT) if (name, x.dtype.kind) == ("sum", "b") else x, FORWARD, op=name)[0]
    dtype = x.dtype if x.dtype.kind in "fc" else FLOAT
    total = _all_reduce(astype(x, np.promote_types(dtype, np.float32)), FORWARD, op="sum")[0]
    return astype(total / len(world().ranks), dtype)


def all_gather(x: Any) -> Any:
    """Every rank's `x`, stacked along a new first axis: item `k` is rank `k`'s."""
    return _all_gather(_numbers(x, "all_gather"), FORWARD)[0]


def broadcast(x: Any, src: int = 0) -> Any:
    """A copy of the `x` of rank `src`. The other ranks give one of the same shape and dtype."""
    src, last = as_size(src), len(world().ranks) - 1
    require((src >= 0) & (src <= last), ValueError, "broadcast has src=", src, f", but the ranks are 0 to {last}")
    return _broadcast(_numbers(x, "broadcast"), FORWARD, src)[0]
