"""Plain values as JSON: the attributes of ops, and the constants among arguments and results."""

from __future__ import annotations

import builtins
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import GradientError, IntegerLimitError, TypeChangeError, UnsupportedError
from ..ir import DType, Kind, Tracking

DTYPES = {
    name: np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: E501, SIM905
}
_OURS = GradientError, IntegerLimitError, TypeChangeError, UnsupportedError
ERRORS: dict[str, type[BaseException]] = {
    cls.__name__: cls
    for cls in [*vars(builtins).values(), np.linalg.LinAlgError, *_OURS]
    if isinstance(cls, type)
    and issubclass(cls, BaseException)
    # These cannot be made from a message alone, or are newer than the oldest Python that may load the file.
    and not re.fullmatch("Unicode.+Error|.*ExceptionGroup|PythonFinalizationError|_.*", cls.__name__)
}


class NotPlain(TypeError):
    """A value that a file cannot hold."""


def dtype_name(dtype: DType) -> str:
    if dtype.name not in DTYPES or not dtype.isnative:
        raise NotPlain(f"the dtype {dtype}")
    return dtype.name


def built_in_base(cls: type[BaseException]) -> type[BaseException]:
    """The class that stands for this one in a file."""
    return next(base for base in cls.__mro__ if ERRORS.get(base.__name__) is base)


def encode(value: Any) -> Any:
    """Two values have equal JSON text only if no code can tell them apart."""
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"scalar": [dtype_name(value.dtype), encode(value.item())]}
    if value is None or type(value) in (bool, int) or isinstance(value, str) and not hasattr(value, "_value_"):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": "-" * (math.copysign(1, value) < 0) + str(abs(value))}
    if type(value) is tuple:
        return list(map(encode, value))
    if isinstance(value, np.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, type) and issubclass(value, BaseException):
        return {"error": built_in_base(value).__name__}
    if type(value) not in _TAGGED:
        raise NotPlain(f"a {type(value).__name__}")
    tag, content = _TAGGED[type(value)]
    return {tag: encode(content(value))}


def decode(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return tuple(map(decode, encoded))
    if isinstance(encoded, dict):
        ((tag, content),) = encoded.items()
        return _READERS[tag](decode(content))
    return encoded


def _scalar(content: tuple[str, Any]) -> np.generic:
    name, number = content
    if type(number) not in (bool, int, float, complex):
        raise TypeError("a scalar holds one number")
    with np.errstate(all="ignore"):
        return DTYPES[name].type(number)  # type: ignore[no-any-return]


_TAGGED: dict[type, tuple[str, Callable[[Any], Any]]] = {
    complex: ("complex", lambda z: (z.real, z.imag)),
    bytes: ("bytes", bytes.hex),
    range: ("range", lambda r: (r.start, r.stop, r.step)),
    type(...): ("ellipsis", lambda _: None),
    Kind: ("kind", lambda kind: kind.value),
    Tracking: ("tracking", lambda tracking: tracking.name.lower()),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "scalar": _scalar,
    "float": float,
    "dtype": DTYPES.__getitem__,
    "error": ERRORS.__getitem__,
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "kind": Kind,
    "tracking": lambda name: Tracking[name.upper()],
}
