"""An eager and a converted world that take the same steps, and are compared after each."""

import contextlib
import functools
import io
import linecache
import random
import re
import tempfile
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

import tostatic as ts
from fuzz_boundary.observing import Observation, differences
from tostatic.nn.random import generator

IMPORTS = """
import collections, contextlib, copy, dataclasses, datetime, decimal, fractions, functools, math, operator, pathlib
import random, re, statistics, types
import numpy as np, tostatic as ts
from scipy import interpolate, special
from tostatic import nn
class Refused(ArithmeticError):
    def __init__(self, at):
        super().__init__("refused", at)
        self.at = at
def require(holds, at):
    if not holds: raise Refused(at)
class Announced:
    def __enter__(self): print("enter")
    def __exit__(self, cls, error, traceback): print("exit", cls is None)
@contextlib.contextmanager
def forgiving():
    try: yield
    except Exception as error: print("forgave", error)
"""
START = """
grid = (np.arange(36.0).reshape(6, 6) * 7 % 23 - 9) / 4 + 3 * np.eye(6)
a, b, k, r, kept, count = grid[:3, :3].copy(), grid[3:, 3:].copy(), 1, None, [], 0
"""
_MISFIT = re.compile("(This call|input_spec) does not fit|`.*` of a loaded model must be")


class Fault(NamedTuple):
    kind: str
    detail: str


@functools.lru_cache(maxsize=2048)
def _compiled(source):
    file = f"<step {hash(source):x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return compile(source, file, "exec")


def _inside(value):
    """It, and all that it holds."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [value, *(found for part in parts for found in _inside(part))]


def scribble(result):
    """Change whatever can be changed, as its caller may."""
    for value in _inside(result):
        if isinstance(value, np.ndarray) and value.flags.writeable and value.size:
            value[(0,) * value.ndim] = 7
        elif hasattr(value, "append"):
            value.append(7)
        elif isinstance(value, dict | np.poly1d):
            value[0] = 7
        elif hasattr(value, "item") and hasattr(value, "__dict__"):
            value.item = 7


def backward(result):
    sum((value * value).sum() for value in _inside(result) if isinstance(value, ts.Tensor)).backward()


def _finite_differences(fn, v):
    steps = 1e-6 * np.eye(len(v))
    return np.float32([fn(v), *((fn(v + step) - fn(v - step)) / 2e-6 for step in steps)])


class _Output(io.StringIO):
    def __init__(self, variables):
        super().__init__()
        self.variables = variables

    def write(self, text):
        self.variables.get("on_print", lambda: None)()
        return super().write(text)


class World:
    """Its variables, and its own state of each global random stream. With no `backend`, nothing is converted."""

    def __init__(self, backend):
        self.backend, self.variables = backend, {"__name__": "world"}
        exec(_compiled(IMPORTS), self.variables)
        self.variables.update(
            jit=self.jit, slope=self.slope, reloaded=self.reloaded, scribble=scribble, backward=backward
        )
        self.given, self.output = set(self.variables), _Output(self.variables)
        np.random.seed(0), random.seed(0), ts.seed(0)
        self._keep_streams()

    def jit(self, fn):
        return ts.to_static(fn, backend=self.backend) if self.backend else fn

    def slope(self, fn):
        """A function that gives the value and the gradient, as float32, since differences are no more exact."""
        if not self.backend:
            return functools.partial(_finite_differences, fn)
        both = self.jit(ts.value_and_grad(fn))
        return functools.partial(lambda fn, v: np.hstack(both(v)).astype(np.float32), fn)

    def reloaded(self, obj, input_spec):
        if not self.backend:
            return obj
        with tempfile.TemporaryDirectory() as folder:
            ts.save(obj, f"{folder}/saved.tsp", input_spec)
            return ts.load(f"{folder}/saved.tsp", backend=self.backend)

    def _keep_streams(self):
        self.streams = np.random.get_state(), random.getstate(), generator.bit_generator.state

    def run(self, source):
        """The error that it raises, if any."""
        legacy, python, generator.bit_generator.state = self.streams
        np.random.set_state(legacy), random.setstate(python)
        try:
            with (
                contextlib.redirect_stdout(self.output),
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="ignore"),
            ):
                exec(_compiled(source), self.variables)
        except Exception as error:
            return error
        finally:
            self._keep_streams()

    def cache_misses(self):
        return [value.cache_info().misses for value in self.variables.values() if hasattr(value, "cache_info")]

    def facts(self):
        shown = {name: value for name, value in self.variables.items() if name not in self.given | {"f", "g", "model"}}
        if model := self.variables.get("model"):
            shown["model.parameters()"] = model.parameters()
        (_, words, position, *_), (_, python, _), layers = self.streams
        streams = words[0].item(), position, python[0], python[-1], layers["state"]
        return Observation(shown).facts | {("random streams", ""): streams, ("printed", ""): self.output.getvalue()}


class Pair:
    """`step` does nothing once there is a `fault`, or once the worlds have parted in a way that is allowed."""

    def __init__(self, backend):
        self.backend, self.eager, self.converted = backend, World(None), World(backend)
        self.script, self.counts, self.fault, self.has_ended = [], Counter(), None, False
        self.eager.run(START), self.converted.run(START)

    def step(self, source):
        if self.has_ended:
            return
        self.script.append(source)
        self.counts["calls"] += source.startswith("r = ")
        misses = self.converted.cache_misses()
        found = self.converted.run(source)
        if _is_refusal(found):
            self.counts["refused"] += 1
            self.counts[f"refused: {re.sub(r'`.*?`|[0-9]+', '_', str(found)).splitlines()[0]:.100}"] += 1
            # Capture asks a cache where eager code first would. Any other refused call has changed nothing.
            return self._compare(may_part=_is_at_run_time(found) or misses != self.converted.cache_misses())
        expected = self.eager.run(source)
        if isinstance(expected, ts.GradientError):
            self._end("ended: only eager code refuses a gradient")
        elif _built_in(expected) is not _built_in(found):
            shown = "".join(traceback.format_exception(found, limit=-3)) if found else "none"
            self._end(fault=Fault("exception", f"eager: {expected!r}\nconverted: {shown}"))
        else:
            self.counts["errors that agree"] += expected is not None
            self._compare()

    def _compare(self, may_part=False):
        found = differences(self.eager.facts(), self.converted.facts())
        faults = [each for each in found if not self._is_promoted_number(*each)]
        if found and (may_part or not faults):
            self._end("ended: writes before a refusal" if may_part else "ended: a Python number came back as NumPy's")
        elif faults:
            what, where, want, got = faults[0]
            self._end(fault=Fault(what, f"{what} of {where or 'the world'}\neager: {want!r}\nconverted: {got!r}"))

    def _is_promoted_number(self, what, where, want, got):
        has_paths = any(
            re.search(r"(?s)def f\(.*\b(if|for|or|min|max|sorted|try|with)\b", step) for step in self.script
        )
        return what == "type" and (want, got) in [("float", "float64"), ("int", "int64")] and has_paths

    def _end(self, reason=None, fault=None):
        self.has_ended, self.fault = True, fault
        self.counts.update([reason] if reason else [])


def _is_refusal(error):
    """A saved program also refuses arguments unlike those that it was saved for."""
    return isinstance(error, ts.ConversionError) or _MISFIT.match(str(error))


def _is_at_run_time(refusal):
    is_of_capture = isinstance(refusal, ts.ConversionError) and not isinstance(refusal, ts.GradientError)
    return not is_of_capture or "uses after this host call" in str(refusal)


def _built_in(error):
    """A saved program raises the nearest built-in class."""
    return next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")


def replay(script, backend):
    pair = Pair(backend)
    for source in script:
        pair.step(source)
    return pair
