"""The table of intrinsics. Each is emitted by `f(env, statement, *arguments, **options)`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .....ir import Shape, sizes
from ....loops.ir.expressions import Scalar
from ....loops.ir.statements import Intrinsic
from ...llvm.values import LLValue
from ...math.elements import Element, parts
from ...runtime import stack
from ...runtime.context import STACK_LIMIT
from ...runtime.threads import running_thread_count
from ..calls import DEPTH_LEFT
from ..environment import EmitEnv

# It gives its results if they are scalars, and binds them itself if not.
_Emitter = Callable[..., Sequence[Element] | None]
_E = TypeVar("_E", bound=_Emitter)
_EMITTERS: dict[str, _Emitter] = {}


def intrinsic(name: str) -> Callable[[_E], _E]:
    def register(emit: _E) -> _E:
        _EMITTERS[name] = emit
        return emit

    return register


def emit_intrinsic(env: EmitEnv, statement: Intrinsic) -> None:
    if results := _EMITTERS[statement.name](env, statement, *statement.arguments, **statement.options):
        for binding, result in zip(statement.results, results, strict=True):
            assert isinstance(binding, Scalar)
            env.bind(binding.atom, *parts(result))


@contextlib.contextmanager
def each_index(env: EmitEnv, shape: Shape) -> Iterator[list[LLValue]]:
    """Plain loops in C order, once their work is counted."""
    env.count_work(env.index(sizes.product(shape)))
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(env.fn.range(0, env.index(dim))) for dim in shape]


@intrinsic("thread_count")
def _thread_count(env: EmitEnv, statement: Any) -> list[Element]:
    return [running_thread_count(env.fn)]


@intrinsic("has_room_to_call")
def _has_room_to_call(env: EmitEnv, statement: Any) -> list[Element]:
    return [(env.parts(DEPTH_LEFT)[0] > 0) & (stack.pointer(env.fn) > env.context[STACK_LIMIT])]
