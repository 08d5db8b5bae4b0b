"""Parameters of which every rank has a copy, and the averaging of their gradients.

Averaging is one exchange at the end of a backward pass, whatever path led there, so the ranks need not agree on
anything before it. It averages the whole `.grad`: what an earlier pass left there is the same on all ranks, and stays.
A rank that has come to the optimiser's step first takes part in the exchanges that the others still have to make.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..eager import GradNode, Tensor, engine, no_grad, to_tensor
from ..eager.tape import Accumulator, ancestry
from ..errors import UnsupportedError
from ..ir import BOOL, Descriptor, Op, active, array, weak
from ..ir.op import any_error
from .collectives import broadcast
from .world import RankError, world

_BY_NAME: weakref.WeakValueDictionary[str, Replicas] = weakref.WeakValueDictionary()
_BY_MEMBER: weakref.WeakValueDictionary[int, Replicas] = weakref.WeakValueDictionary()
_PURPOSE = "the averaging of a DataParallel's gradients"


class Replicas:
    """The parameters of one DataParallel. Its `name` is the same on every rank."""

    def __init__(self, name: str, parameters: Iterable[Tensor], bucket_bytes: int, anchor: Tensor | None = None):
        self.name, self.parameters, self.bucket_bytes = name, tuple(parameters), bucket_bytes
        # A zero that the layer's result depends on, so that a pass which used no parameter is still seen to be its.
        self.anchor = to_tensor(np.float32(0), stop_gradient=False) if anchor is None else anchor
        self.averages = True  # False inside `no_sync`
        self.copies = 0
        if len(world().ranks) > 1:
            engine.after_backward.add(_after_backward)
            _BY_NAME[name] = self
            _BY_MEMBER.update({id(member): self for member in (*self.parameters, self.anchor)})

    def __reduce__(self) -> tuple[Any, ...]:
        self.copies += 1
        return Replicas, (f"{self.name}.{self.copies}", self.parameters, self.bucket_bytes, self.anchor)


def replicate(state: Mapping[str, Tensor], parameters: Iterable[Tensor], bucket_bytes: int) -> Replicas:
    """Give each Tensor of `state` the value that it has on rank 0."""
    if active.tracer is not None:
        raise UnsupportedError("A DataParallel cannot be made in a converted function.", "wrap the layer outside it.")
    group = world()
    group.meet("DataParallel(...)")
    name = str(group.meetings)
    _require_alike(group.gather_objects([f"{key}: {x.dtype}{list(x.shape)}" for key, x in state.items()]))
    with no_grad():
        for x in state.values():
            x[...] = to_tensor(broadcast(x.numpy()), device=x.device)
    return Replicas(name, parameters, bucket_bytes)


def _require_alike(descriptions: Sequence[Sequence[str]]) -> None:
    for rank, own in enumerate(descriptions):
        for first, other in itertools.zip_longest(descriptions[0], own, fillvalue="nothing more"):
            if first != other:
                raise RankError(f"The layer of a DataParallel has `{first}` on rank 0, but `{other}` on rank {rank}.")


def replicas_among(*tensors: Any) -> tuple[Replicas, ...]:
    """Those that any of `tensors` belongs to."""
    if not _BY_NAME:
        return ()
    return tuple(dict.fromkeys(found for x in tensors if (found := _BY_MEMBER.get(id(x)))))


class Offer(NamedTuple):
    """What one rank brings to an exchange, of one `Replicas`."""

    name: str
    is_reached: bool  # by the backward pass that has just ended
    bucket_bytes: int
    parameter_count: int


def _average(*operands: Any, offers: Sequence[Offer]) -> tuple[Any, ...]:
    """From a gradient and a live bit for each parameter of `offers`, to the same. A dead gradient is not read.

    A rank that has reached nothing is at its step and has heard that another is not: it stays until all are.
    """
    pairs, is_waiting = iter(zip(operands[::2], operands[1::2], strict=True)), not any(o.is_reached for o in offers)
    held = {
        offer: [(np.asarray(g), bool(live)) for g, live in itertools.islice(pairs, offer.parameter_count)]
        for offer in offers
    }
    if not is_waiting:
        world().meet(_PURPOSE, flag=True)
    _exchange(held)
    while is_waiting and _others_average():
        _exchange(held)
    return tuple(item for own in held.values() for pair in own for item in pair)


def _others_average() -> bool:
    return world().meet(_PURPOSE)


def _exchange(held: dict[Offer, list[tuple[Any, bool]]]) -> None:
    """Average, in `held`, the gradients of each DataParallel that any rank has reached."""
    described = {
        offer.name: (offer, [f"{g.dtype}{list(g.shape)}" for g, _ in own], [live for _, live in own])
        for offer, own in held.items()
    }
    heard = world().gather_objects(described)
    for name in sorted({name for each in heard for name, (offer, _, _) in each.items() if offer.is_reached}):
        if absent := [rank for rank, each in enumerate(heard) if name not in each]:
            raise RankError(
                f"A backward pass has reached a DataParallel that rank {absent[0]} cannot average now: there it is "
                "gone, or inside `no_sync`, or left out of the converted function or the optimiser that is running."
            )
        offers, types, lives = zip(*(each[name] for each in heard), strict=True)
        _require_alike(types)
        _average_in_buckets(held[described[name][0]], np.flatnonzero(np.any(lives, axis=0)), offers[0].bucket_bytes)


def _average_in_buckets(own: list[tuple[Any, bool]], used: Iterable[Any], bucket_bytes: int) -> None:
    group, buckets, parts = world(), [], {}
    for dtype, positions in _bucketed({k: own[k][0] for k in used}, bucket_bytes):
        ends = np.cumsum([own[k][0].size for k in positions])
        buckets.append(np.empty(ends[-1], np.promote_types(dtype, np.float32)))
        for k, part in zip(positions, np.split(buckets[-1], ends[:-1]), strict=True):
            g, live = own[k]
            parts[k] = part.reshape(g.shape)
            np.divide(g if live else 0, len(group.ranks), out=parts[k], dtype=part.dtype)
    group.sum_in_place(buckets)
    for k, part in parts.items():
        own[k] = part.astype(own[k][0].dtype, copy=False), True


def _bucketed(gradients: Mapping[int, Any], limit: int) -> list[tuple[Any, list[int]]]:
    """Each bucket's dtype and members. One is closed once it holds `limit` bytes."""
    buckets: list[tuple[Any, list[int]]] = []
    filling: dict[Any, list[int]] = {}
    room: dict[Any, int] = {}
    for k, g in gradients.items():
        if room.get(g.dtype, 0) <= 0:
            filling[g.dtype], room[g.dtype] = [], limit
            buckets.append((g.dtype, filling[g.dtype]))
        filling[g.dtype].append(k)
        room[g.dtype] -= g.nbytes
    return buckets


def _infer_average(*operands: Descriptor, offers: Sequence[Offer]) -> list[Descriptor]:
    return [found for g in operands[::2] for found in (array(g.dtype, g.shape), weak(BOOL))]


average_gradients = Op("average_gradients", _average, _infer_average, raises=any_error, effect=True, many=True)

# For a rank at its step: whether another has come from a backward pass instead.
others_average = Op("others_average", _others_average, lambda: weak(BOOL), raises=any_error, effect=True)


def _average_eagerly(reached: Sequence[Replicas]) -> None:
    offered = [replicas for replicas in _BY_NAME.values() if replicas.averages]
    offers = [Offer(each.name, each in reached, each.bucket_bytes, len(each.parameters)) for each in offered]
    parameters = [parameter for replicas in offered for parameter in replicas.parameters]
    given = [
        np.broadcast_to(np.zeros((), p.dtype), p.shape) if p.grad is None else _on_host(p.grad) for p in parameters
    ]
    operands = [item for g, p in zip(given, parameters, strict=True) for item in (g, p.grad is not None)]
    results = _average(*operands, offers=offers)
    for parameter, old, new in zip(parameters, given, results[::2], strict=True):
        if new is not old:
            parameter.grad = to_tensor(new, device=parameter.device)


def _on_host(g: Tensor) -> Any:
    return g._data if isinstance(g._data, np.ndarray) else np.asarray(g.numpy())


def _after_backward(root: GradNode) -> None:
    leaves = [node.leaf() for node in ancestry([root], 0) if isinstance(node, Accumulator)]
    reached = replicas_among(*leaves)
    for replicas in reached:
        replicas.anchor.clear_grad()
    if any(replicas.averages for replicas in reached):
        _average_eagerly(reached)


def wait_for_gradients(parameters: Sequence[Any]) -> None:
    """Before `parameters` are updated: if they are replicas, see the other ranks through their backward passes."""
    if any(replicas.averages for replicas in replicas_among(*parameters)) and _others_average():
        _average_eagerly(())
