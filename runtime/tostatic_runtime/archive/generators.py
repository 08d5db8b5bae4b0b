"""Random generators as JSON. One that belongs to the process is saved by name, and any other with its state."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np

from ..ops.primitives.draws import GENERATORS, STREAMS
from ..ops.primitives.generator_states import BIT_GENERATORS, get_state, set_state
from .data import NotPlain


def encode_generator(generator: Any) -> dict[str, Any]:
    if stream := next((name for name, found in STREAMS.items() if found is generator), None):
        return {"stream": stream}
    if type(generator) not in GENERATORS:
        raise NotPlain(f"a {type(generator).__name__}")
    state = generator.getstate() if isinstance(generator, random.Random) else get_state(generator)
    return {"type": type(generator).__name__, "state": json.loads(json.dumps(state, default=np.ndarray.tolist))}


def decode_generator(encoded: dict[str, Any]) -> Any:
    if "stream" in encoded:
        return STREAMS[encoded["stream"]]
    type, state = encoded["type"], encoded["state"]
    if type == "Random":
        generator: Any = random.Random()
        generator.setstate((state[0], tuple(state[1]), state[2]))
        return generator
    cls = np.random.RandomState if type == "RandomState" else np.random.Generator
    set_state(generator := cls(BIT_GENERATORS[state["bit_generator"]]()), state)
    return generator
