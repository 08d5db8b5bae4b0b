"""All that a user could see of a world, as plain data that can be compared."""

import collections.abc
import datetime
import functools
import itertools
import numbers
import pathlib
import re
import types

import numpy as np

import tostatic as ts

# One of these may stand for an equal one, as in Python itself.
_IMMUTABLE = (str, bytes, range, type(None), datetime.datetime, numbers.Number, pathlib.PurePath, re.Pattern)
_CODE = (type, types.ModuleType, ts.nn.Layer, ts.optim.SGD.__base__)


class Observation:
    """`facts` maps `(what, where)` to a value, as in `("dtype", "r[0]")`."""

    def __init__(self, variables):
        self.facts, self._first, self._arrays = {}, {}, {}
        for name, value in variables.items():
            self._visit(value, name)
        for (first, a), (second, b) in itertools.combinations(self._arrays.items(), 2):
            if np.shares_memory(a, b):
                self.facts["aliasing", f"{first} and {second}"] = True

    def _visit(self, value, path):
        self.facts["type", path] = type(value).__name__
        if isinstance(value, int | float | complex | np.number | np.bool_):
            self.facts["value", path] = value
        elif isinstance(value, _IMMUTABLE):
            self.facts["value", path] = repr(value)
        elif id(value) in self._first and not isinstance(value, tuple | slice):
            self.facts["identity", path] = self._first[id(value)][0]
        else:
            self._first[id(value)] = path, value
            self._look_into(value, path)

    def _look_into(self, value, path):
        if isinstance(value, np.ndarray):
            self._arrays[path] = value
            long_axes = [abs(stride) for stride, n in zip(value.strides, value.shape, strict=True) if n > 1]
            order = np.argsort(long_axes, kind="stable").tolist() if value.size else None
            self.facts["layout", path] = value.flags.c_contiguous, value.flags.f_contiguous, order
            self.facts["writeable", path] = value.flags.writeable
        if isinstance(value, np.ndarray | ts.Tensor):
            self.facts["dtype", path], self.facts["shape", path] = value.dtype, value.shape
            self.facts["value", path] = value.numpy() if isinstance(value, ts.Tensor) else value
        for name, part in _parts(value):
            self._visit(part, path + name)


def _parts(value):
    if isinstance(value, ts.Tensor):
        return _attributes(value, "stop_gradient", "is_leaf", "grad")
    if isinstance(value, ts.nn.Layer):
        return [(".parameters()", value.parameters())]
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return [(".state", value.bit_generator.state["state"] if hasattr(value, "bit_generator") else _legacy(value))]
    if isinstance(value, collections.abc.Mapping):
        return [(".keys()", repr(list(value))), *((f"[{key!r}]", item) for key, item in value.items())]
    if isinstance(value, list | tuple | collections.deque | collections.abc.MappingView | bytearray | set):
        return [(f"[{k}]", item) for k, item in enumerate(sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, functools.partial | slice | BaseException | types.MethodType | types.BuiltinMethodType):
        return _attributes(value, "args", "keywords", "start", "stop", "__self__")
    if isinstance(value, _CODE):
        return _attributes(value, "gain", "extra")
    if isinstance(value, types.FunctionType) or hasattr(value, "__wrapped__"):
        return []
    return _attributes(value, *sorted(getattr(value, "__dict__", None) or getattr(value, "__slots__", ())))


def _attributes(value, *names):
    return [(f".{name}", getattr(value, name)) for name in names if hasattr(value, name)]


def _legacy(generator):
    _, words, position, *_ = generator.get_state()
    return int(words[0]), position


def differences(expected, found):
    """Each as `(what, where, eager, converted)`."""
    pairs = ((*key, expected.get(key, "absent"), found.get(key, "absent")) for key in expected | found)
    return [(what, where, want, got) for what, where, want, got in pairs if not _is_same(want, got)]


def _is_same(want, got):
    numeric = (np.ndarray, np.generic, float, complex)
    if not (isinstance(want, numeric) and isinstance(got, numeric)):
        return not isinstance(want, np.ndarray) and not isinstance(got, np.ndarray) and want == got
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or want.tobytes() == got.tobytes() or want.dtype.kind not in "fc":
        return want.shape == got.shape and (want.tobytes() == got.tobytes() or np.array_equal(want, got))
    tolerance = {2: 4e-3, 4: 1e-4}.get(want.real.itemsize, 1e-6)  # a float64 may have been computed from float32
    return np.allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
