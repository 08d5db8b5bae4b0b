"""Random generators as JSON. One that belongs to the process is saved by name, and any other with its state."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np

from ..ops.primitives.draws import GENERATORS, STREAMS
from .data import NotPlain

_BITS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def encode_generator(generator: Any) -> dict[str, Any]:
    if stream := next((name for name, found in STREAMS.items() if found is generator), None):
        return {"stream": stream}
    if type(generator) not in GENERATORS:
        raise NotPlain(f"a {type(generator).__name__}")
    state: Any
    if isinstance(generator, random.Random):
        state = generator.getstate()
    else:
        is_legacy = isinstance(generator, np.random.RandomState)
        state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return {"type": type(generator).__name__, "state": json.loads(json.dumps(state, default=np.ndarray.tolist))}


def decode_generator(encoded: dict[str, Any]) -> Any:
    if "stream" in encoded:
        return STREAMS[encoded["stream"]]
    type, state = encoded["type"], encoded["state"]
    if type == "Random":
        generator: Any = random.Random()
        generator.setstate((state[0], tuple(state[1]), state[2]))
        return generator
    # NumPy indexes with these two unchecked.
    if state["state"].get("pos", 0) not in range(625) or state.get("buffer_pos", 0) not in range(5):
        raise ValueError("a random generator's position is out of range")
    bits = _BITS[state["bit_generator"]]()
    if type == "RandomState":
        generator = np.random.RandomState(bits)
        generator.set_state(state)
        return generator
    bits.state = state
    return np.random.Generator(bits)
