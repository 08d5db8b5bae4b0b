"""The state of a NumPy generator as bytes, from which a copy of the generator gives the same numbers again."""

from __future__ import annotations

import functools
import io
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
# The first byte of a state is a position here, so the order is part of the file format.
_KINDS = [(cls, bits) for cls in (np.random.Generator, np.random.RandomState) for bits in BIT_GENERATORS.values()]
_REENTRANT_LOCK = type(threading.RLock())
_NO_STATE = np.empty(0, np.uint8)


def get_state(generator: Any) -> Any:
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    # NumPy indexes with these two unchecked.
    if state["state"].get("pos", 0) not in range(625) or state.get("buffer_pos", 0) not in range(5):
        raise ValueError("a random generator's position is out of range")
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def draw_with_state(generator: Any, draw: Callable[[Any], Any], most_bytes: int) -> tuple[Any, np.ndarray]:
    """`draw(generator)`, and the state before it. That is empty if it is too large, or would not give the same."""
    bits: Any = getattr(generator, "_bit_generator", None)
    kind = _KINDS.index(pair) if most_bytes > 0 and (pair := (type(generator), type(bits))) in _KINDS else None
    if kind is None or _state_bytes(kind) > most_bytes:
        return draw(generator), _NO_STATE.copy()

    def record() -> tuple[Any, np.ndarray]:
        state = bytearray([kind]) + _packed(get_state(generator))
        return draw(generator), np.frombuffer(state, np.uint8)

    if isinstance(bits.lock, _REENTRANT_LOCK):
        with bits.lock:
            return record()
    drawn, state = record()  # With an older NumPy, another thread may draw in between.
    is_right = threading.active_count() == 1 or np.array_equal(draw(generator_at(state)), drawn)
    return drawn, state if is_right else _NO_STATE.copy()


def generator_at(state: np.ndarray) -> Any:
    """A generator in this state. It is this thread's, until its next call."""
    data = state.tobytes()
    if not data or data[0] >= len(_KINDS) or len(data) != _state_bytes(data[0]):
        raise ValueError("this is not the state of a random generator")
    generator, like = _scratch(data[0], threading.get_ident())
    set_state(generator, _unpacked(like, io.BytesIO(data[1:])))
    return generator


@functools.lru_cache(maxsize=64)
def _scratch(kind: int, thread: int) -> tuple[Any, Any]:
    cls, bits = _KINDS[kind]
    return (generator := cls(bits(0))), get_state(generator)


@functools.cache
def _state_bytes(kind: int) -> int:
    return 1 + len(_packed(_scratch(kind, threading.get_ident())[1]))


def _packed(x: Any) -> bytes:
    if isinstance(x, dict):
        return b"".join(map(_packed, x.values()))
    if isinstance(x, int):
        return x.to_bytes(16, "little")
    return b"" if isinstance(x, str) else np.asarray(x).tobytes()


def _unpacked(like: Any, data: io.BytesIO) -> Any:
    if isinstance(like, dict):
        return {name: _unpacked(part, data) for name, part in like.items()}
    if isinstance(like, int):
        return int.from_bytes(data.read(16), "little")
    if isinstance(like, float):
        return struct.unpack("d", data.read(8))[0]
    return like if isinstance(like, str) else np.frombuffer(data.read(like.nbytes), like.dtype)
