"""One function and the calls to make of it, all as text, so that a case can be sent, shrunk and kept."""

import contextlib
import functools
import json
import linecache
import math
import tomllib
from collections import deque
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import numpy as np

from fuzz import props
from native.fences import fenced

FILE = "<fuzzed>"
LIBRARIES = {"np": np, "math": math, "deque": deque, "SimpleNamespace": SimpleNamespace, "contextlib": contextlib}
LIBRARIES |= {name: getattr(props, name) for name in ("outer", "Stuck", "Logged", "rolled_back")}


@dataclass(frozen=True)
class Case:
    source: str  # defines `f`
    calls: tuple[str, ...]  # each assigns the parameters of `f`, with arrays from `data`
    input_spec: str = "None"
    is_saved: bool = True  # saving captures several times over, so only some cases do it
    gradient: str = ""  # the route on which to check gradients, if any

    @classmethod
    def read(cls, path):
        fields = tomllib.loads(path.read_text())
        return cls(**fields | {"calls": tuple(fields["calls"])})

    def __str__(self):
        """What `read` reads."""
        fields = asdict(self)
        source = f"source = '''\n{fields.pop('source').strip()}\n'''"
        return "\n".join([source, *(f"{name} = {json.dumps(value, indent=4)}" for name, value in fields.items()), ""])

    def show_source(self):
        linecache.cache[FILE] = len(self.source), None, self.source.splitlines(keepends=True), FILE

    def function(self):
        self.show_source()
        exec(compile(self.source, FILE, "exec"), namespace := dict(LIBRARIES))
        return namespace["f"]


@functools.lru_cache(maxsize=16)
def _compiled(call):
    return compile(call, "<call>", "exec")


def arguments(call, make=None):
    """The arguments of a call by name. `make` stands in for `data`."""
    exec(_compiled(call), {"np": np, "data": make or data}, named := {})
    return named


def data(seed, shape, dtype, flavour):
    """An array whose "exact" values tie, whose "smooth" ones do not, and whose "wild" ones are extreme."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    array = np.empty(shape, dtype)
    if dtype.kind in "fc":
        parts = rng.normal(size=(2, *shape)) if flavour == "smooth" else rng.integers(-10, 11, (2, *shape)) / 4
        array[...] = parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]
    else:
        array[...] = rng.integers(*{"b": (0, 2), "u": (0, 9), "i": (-4, 6)}[dtype.kind], shape)
    if flavour == "wild" and dtype.kind in "fiu":
        extremes = [np.nan, np.inf, -np.inf, -0.0] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        np.copyto(array, rng.choice(np.array(extremes, dtype), shape), where=rng.random(shape) < 0.25)
    return array


def fenced_data(seed, shape, dtype, flavour):
    """The same, next to an unreadable page. That is only for native code: NumPy itself reads past some arrays."""
    array = fenced(math.prod(shape), dtype, at_end=seed % 4).reshape(shape)
    array[...] = data(seed, shape, dtype, flavour)
    return array
