"""The addresses of NumPy's own C functions in this process, which generated code calls directly."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ....ir import DType

PAYLOAD = object.__basicsize__ // 8  # the first word after an object's header
_GUFUNC_LOOPS, _GUFUNC_DATA = PAYLOAD + 2, PAYLOAD + 3  # the words of `functions` and `data` in a `PyUFuncObject`
_GET_ARR_FUNCS = 365  # in NumPy's table of functions
_SORTS = {"sort_quicksort": 33, "argsort_quicksort": 36, "argsort_stable": 38}  # words of a `PyArray_ArrFuncs`


def python_function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_address = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def api_function(position: int) -> int:
    return _word_at(capsule_address(np._core._multiarray_umath._ARRAY_API, None), position)  # type: ignore[attr-defined]


@functools.cache
def routine(name: str, dtype: DType) -> int:
    """A sort for this dtype, or a sampler of `Generator`. 0 if NumPy has none."""
    if name in _SORTS:
        table_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(api_function(_GET_ARR_FUNCS))
        return _word_at(table_of(dtype), _SORTS[name])
    return ctypes.cast(getattr(_samplers(), name, None), ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def gufunc_loop(gufunc: Any, dtype: DType) -> int:
    return _for_dtype(gufunc, _GUFUNC_LOOPS, dtype)


def gufunc_data(gufunc: Any, dtype: DType) -> int:
    """The last argument of that loop."""
    return _for_dtype(gufunc, _GUFUNC_DATA, dtype)


def _for_dtype(gufunc: Any, field: int, dtype: DType) -> int:
    table = _word_at(id(gufunc), field)
    return table and _word_at(table, [types[0] for types in gufunc.types].index(dtype.char))


@functools.cache
def _samplers() -> ctypes.CDLL:
    """NumPy's manual opens the same file, in its example for CFFI."""
    return ctypes.CDLL(np.random._generator.__file__)


def _word_at(address: int, word: int) -> int:
    return ctypes.c_size_t.from_address(address + 8 * word).value
