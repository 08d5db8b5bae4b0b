"""Declared shapes and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tostatic_runtime.eager import Tensor
from tostatic_runtime.ir import DType


@dataclass(frozen=True, init=False)
class InputSpec:
    """An array's shape and dtype. None (or -1) is a size known only at run time; equal strings are equal sizes."""

    shape: tuple[int | str | None, ...]
    dtype: DType
    name: str | None

    def __init__(
        self, shape: Sequence[int | str | None], dtype: DTypeLike = "float32", name: str | None = None
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise TypeError(f"an InputSpec takes a list of sizes and then a dtype, but its shape is {shape!r}")
        dims = tuple(dim if dim is None or isinstance(dim, str) else operator.index(dim) for dim in shape)
        if any(isinstance(dim, int) and dim < -1 for dim in dims) or np.dtype(dtype).kind not in "biufc":
            raise ValueError(f"an InputSpec needs sizes of 0 or more and a numeric dtype, not {dims} and {dtype}")
        object.__setattr__(self, "shape", tuple(None if dim == -1 else dim for dim in dims))
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "name", name)


def match_specs(specs: Sequence[Any], args: Sequence[Any], labels: Sequence[str]) -> dict[int, InputSpec]:
    """The spec of each array among `args`, by its id. Raises if one does not fit."""
    named: dict[str, int] = {}
    matched: dict[int, InputSpec] = {}
    for spec, value, label in (found for triple in zip(specs, args, labels, strict=False) for found in _pairs(*triple)):
        _check(spec, value, spec.name or label, named)
        other = matched.get(id(value), spec).shape  # one array may stand for two arguments
        shape = [a if isinstance(a, int) or b is None else b for a, b in zip(spec.shape, other, strict=True)]
        matched[id(value)] = InputSpec(shape, spec.dtype, spec.name)
    return matched


def _pairs(spec: Any, value: Any, label: str) -> Iterator[tuple[InputSpec, Any, str]]:
    if isinstance(spec, InputSpec):
        yield spec, value, label
    elif isinstance(spec, dict | list | tuple):
        keys = list(spec) if isinstance(spec, dict) else range(len(spec))
        fits = (
            isinstance(value, dict) and set(keys) <= value.keys()
            if isinstance(spec, dict)
            else isinstance(value, list | tuple) and len(value) == len(spec)
        )
        if not fits:
            hint = ". An array's is `ts.InputSpec(shape, dtype)`" if isinstance(value, np.ndarray | Tensor) else ""
            raise TypeError(f"`{label}` does not have the structure of its input_spec, {spec}{hint}")
        for key in keys:
            yield from _pairs(spec[key], value[key], f"{label}[{key!r}]")
    elif spec is not None:
        raise TypeError(f"input_spec holds InputSpecs, containers of them, or None, not a {type(spec).__name__}")


def _check(spec: InputSpec, value: Any, label: str, named: dict[str, int]) -> None:
    if not isinstance(value, np.ndarray | np.generic | Tensor) and not (type(value) in (int, float) and not spec.shape):
        raise TypeError(
            f"`{label}` must be an array of {spec.dtype}, as its InputSpec says, not a {type(value).__name__}"
        )
    if getattr(value, "dtype", spec.dtype) != spec.dtype:
        raise TypeError(f"`{label}` has dtype {value.dtype}, but its InputSpec says {spec.dtype}")
    shape = np.shape(value)
    expected = [
        named.setdefault(dim, n) if isinstance(dim, str) else dim for dim, n in zip(spec.shape, shape, strict=False)
    ]
    if len(shape) != len(spec.shape) or any(dim not in (None, n) for dim, n in zip(expected, shape, strict=True)):
        sizes = "".join(f", where {dim} is {named[dim]}" for dim in spec.shape if dim in named)
        raise ValueError(f"`{label}` has shape {shape}, but its InputSpec says {list(spec.shape)}{sizes}")
