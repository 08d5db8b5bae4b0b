"""DataParallel inside a converted step: the averaging of gradients becomes an op of the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tostatic_runtime import ops
from tostatic_runtime.analysis.activity import active_values
from tostatic_runtime.distributed.replicas import (
    Offer,
    average_gradients,
    others_average,
    replicas_among,
    wait_for_gradients,
)
from tostatic_runtime.eager import no_grad
from tostatic_runtime.ir import Node, Tracking, Value
from tostatic_runtime.ops.primitives.conversion import detach, track

from ..boundary.environment import current_environment
from ..control.branches import as_condition, cases, if_
from ..semantics import attributes
from ..semantics.replacements import replaces
from ..state.arrays import Traced


def after_backward(nodes: Sequence[Node], output: Value, leaves: Sequence[tuple[Traced, Value]]) -> None:
    """Stage the averaging after a `backward()`. `leaves` are those read so far, each with its differentiated value."""
    values, reached = {id(leaf.buffer): value for leaf, value in leaves}, []
    known = _replicas_among([leaf for leaf, _ in leaves])
    for replicas in known:
        anchor = attributes.load_attribute(replicas, "anchor")
        members = [anchor, *attributes.load_attribute(replicas, "parameters")]
        if output in active_values(nodes, [values[id(x.buffer)] for x in members if id(x.buffer) in values]):
            reached.append(replicas)
            attributes.store_attribute(anchor, "grad", None)
    _average_those_that_do(known, reached, [])


@replaces(wait_for_gradients)
def _wait_for_gradients(parameters: Sequence[Any]) -> None:
    _average_those_that_do(_replicas_among(parameters), None, [])


def _replicas_among(tensors: Sequence[Any]) -> list[Any]:
    """The replica groups of these Tensors. Each call asks again, since a layer may be wrapped after capture."""
    env = current_environment()
    outer = {x.buffer: x.buffer.path for x in tensors if isinstance(x, Traced) and x.buffer.path}
    found = replicas_among(*map(env.inputs.example_of, outer))
    return list(env.read("call", replicas_among, *outer.values(), label="DataParallel", found=found))


def _average_those_that_do(undecided: list[Any], reached: list[Any] | None, offered: list[Any]) -> None:
    """Average the groups that are not under `no_sync`, with a branch for each. `reached` is None at a step."""
    if undecided:
        first, *rest = undecided
        if_(
            as_condition(attributes.load_attribute(first, "averages")),
            lambda: _average_those_that_do(rest, reached, [*offered, first]),
            lambda: _average_those_that_do(rest, reached, offered),
        )
    elif reached is None and offered:
        if_(others_average(), lambda: _average(offered, []))
    elif reached and any(replicas in reached for replicas in offered):
        _average(offered, reached)


def _average(offered: Sequence[Any], reached: Sequence[Any]) -> None:
    offers, parameters = [], []
    for replicas in offered:
        name, own = attributes.load_attribute(replicas, "name"), attributes.load_attribute(replicas, "parameters")
        offers.append(Offer(name, replicas in reached, replicas.bucket_bytes, len(own)))
        parameters += own
    with no_grad():
        operands = [item for parameter in parameters for item in _gradient_and_bit(parameter)]
        results = average_gradients(*operands, offers=tuple(offers))
        for parameter, was_live, g, is_live in zip(
            parameters, operands[1::2], results[::2], results[1::2], strict=True
        ):
            g = track(detach(g, tracking=Tracking.TENSOR), tracking=Tracking.TENSOR)
            found = if_(was_live is True or as_condition(is_live), lambda g=g: g)  # type: ignore[misc]
            attributes.store_attribute(parameter, "grad", found)


def _gradient_and_bit(parameter: Traced) -> tuple[Any, Any]:
    def pair(g: Any) -> tuple[Any, bool]:
        if g is None:
            return ops.call_numpy(np.zeros, (parameter.shape, parameter.dtype), {}), False
        return ops.call_numpy(np.asarray, (g,), {}), True

    return cases(attributes.load_attribute(parameter, "grad"), pair)  # type: ignore[no-any-return]
