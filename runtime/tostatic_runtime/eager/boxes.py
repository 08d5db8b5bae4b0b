"""Boxes: the Tensors that stand for NumPy values while a function transform runs eagerly.

To the user's code a box has its value's class and attributes, and nothing but `stop_gradient` takes its gradient away.
To this library it is a Tensor. A box that outlives its transform is just its value.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ..ir import COMPLEX, FLOAT, Attrs, Kind, Op, describe, weak
from ..ops.operands.operand import Method, Operand
from ..ops.operands.queries import is_complex
from ..ops.primitives.conversion import cast
from . import refusals
from .tape import Edge, GradNode, needs_gradient
from .tensor import HOST_TYPES, Tensor, TensorClass, wrap

_LIBRARY = ("tostatic", "tostatic_runtime")
_EDGE: Any = vars(Tensor)["_edge"]  # the slot
open_transforms: list[float] = []  # of all threads: the serial of each one's first node


_opening = threading.Lock()


@contextlib.contextmanager
def transforming(entry: GradNode) -> Iterator[None]:
    """Open a function transform.

    The `isinstance` hook would slow every eager op, so it exists only while one is open.
    """
    with _opening:
        open_transforms.append(entry.serial)
        TensorClass.__instancecheck__ = _is_instance  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _opening:
            open_transforms.remove(entry.serial)
            if not open_transforms:
                del TensorClass.__instancecheck__


def _is_instance(cls: type, x: Any) -> bool:
    bases = type(x).__mro__
    return cls in bases and (Box not in bases or _is_called_by_library())


def _is_called_by_library() -> bool:
    """Whether the caller's caller is our own code."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _LIBRARY


class Box(Tensor):
    """Stands for an ndarray."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __getattribute__(self, name: str) -> Any:
        is_private = name[0] == "_" and (name[1:2] != "_" or name in ("__array__", "__deepcopy__"))
        if is_private or _is_called_by_library():
            return object.__getattribute__(self, name)
        if not hasattr(self._value, name) and hasattr(Tensor, name):
            raise refusals.no_attribute(type(self._value), name)
        found = getattr(self._value, name)
        if name == "__class__":  # which `isinstance`, `match` and `singledispatch` go by
            return found
        if name[0] == "_" or hasattr(Tensor, name):
            return object.__getattribute__(self, name)
        return getattr(self._plain(f"its `.{name}`"), name)

    @property
    def _value(self) -> Any:
        return self._data

    @property
    def _edge(self) -> Edge | None:
        edge: Edge | None = _EDGE.__get__(self)
        return edge if edge and edge[0].serial >= min(open_transforms, default=math.inf) else None

    @_edge.setter
    def _edge(self, edge: Edge | None) -> None:
        _EDGE.__set__(self, edge)

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if not open_transforms:
            return op(*map(unboxed, operands), **attrs)
        has_tensors = any(isinstance(x, Tensor) and not isinstance(x, Box) for x in operands)
        operands = _promoted(op, operands, attrs)
        if not all(type(getattr(x, "_data", x)) in HOST_TYPES for x in operands):
            # Or the tape would hand the op back to the box, as it does to a distributed tensor.
            operands = [wrap(x._data, x._current_edge()) if isinstance(x, Box) else x for x in operands]
        result = Tensor._apply(self, op, operands, attrs)
        return result if has_tensors else tuple(map(boxed, result)) if op.many else boxed(result)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int and _ends_a_swap_of_rows(self, key, value):
            raise refusals.swapped_rows()
        Tensor.__setitem__(self, key, value)

    def detach(self) -> Tensor:
        return boxed(super().detach())  # type: ignore[no-any-return]

    def item(self, *position: Any) -> Any:
        number = self._data.item(*position)
        if type(number) not in (float, complex) or not needs_gradient(self):
            return number
        element = self[position] if len(position) > 1 else self.flat[position[0] if position else 0]
        return boxed(cast(element, dtype=np.dtype(type(number)), kind=Kind.SCALAR), Kind.WEAK)

    def tolist(self) -> Any:
        if not needs_gradient(self):
            return self._data.tolist()
        return [row.tolist() for row in self] if self.ndim else self.item()

    def _plain(self, conversion: str) -> Any:
        if needs_gradient(self):
            raise refusals.lost_under_transform(conversion)
        return self._value

    def _history_of_copy(self, copy: Tensor, stop_gradient: bool) -> Edge | None:
        if not stop_gradient:
            raise refusals.new_leaf()
        return cast(self, dtype=copy.dtype, kind=Kind.ARRAY)._on(copy._device)._edge  # type: ignore[no-any-return]

    def _text(self, text: str) -> str:
        return _Digits(text) if needs_gradient(self) else text

    def __str__(self) -> str:
        return self._text(str(self._value))

    def __repr__(self) -> str:
        return self._text(repr(self._value))

    def __format__(self, spec: str) -> str:
        return self._text(format(self._value, spec))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __copy__(self) -> Any:
        return self.copy(order="K") if self.kind is Kind.ARRAY else self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._plain("a pickle")], 0)


class ScalarBox(Box):
    """Stands for a NumPy scalar."""

    __slots__ = ()
    __iter__ = __len__ = __contains__ = None  # type: ignore[assignment]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._plain("a key"))


class _Float(np.float64):
    """A float64 of a type that the tape does not know, so that every op on it goes through its box."""


class _Complex(np.complex128):
    """The same for a complex128."""


class NumberBox(ScalarBox):
    """Stands for a Python float or complex. It has Python's operators, and takes the dtype of a NumPy operand."""

    __slots__ = ()

    @property
    def _value(self) -> Any:
        return self._data.item()

    @property
    def real(self) -> Any:
        return boxed(np.real(+_as_scalar(self)), Kind.WEAK)

    @property
    def imag(self) -> Any:
        return boxed(np.imag(_as_scalar(self)), Kind.WEAK) if is_complex(self) else 0.0

    def conjugate(self) -> Any:
        return boxed(np.conjugate(_as_scalar(self)), Kind.WEAK)


def _python_operator(name: str) -> Method:
    def run(*operands: Any) -> Any:
        if not all(type(x) in (NumberBox, bool, int, float, complex) for x in operands):
            return getattr(Operand, name)(*operands)
        cls, (own, *others) = complex if any(map(is_complex, operands)) else float, map(unboxed, operands)
        plain = getattr(cls, name, lambda *_: NotImplemented)(cls(own), *others)  # or Python's error
        if plain is NotImplemented or isinstance(plain, int) or not any(map(needs_gradient, operands)):
            return plain
        first, *rest = (_as_scalar(x) if type(x) is NumberBox else x for x in operands)
        if type(plain) is complex:  # as a root of a negative float is
            first = cast(first, dtype=COMPLEX, kind=Kind.SCALAR)
        result = getattr(Operand, name)(first, *rest)
        return tuple(boxed(x, Kind.WEAK) for x in result) if type(result) is tuple else boxed(result, Kind.WEAK)

    return run


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow"):
    setattr(NumberBox, f"__r{_name}__", _python_operator(f"__r{_name}__"))
    for _form in (f"__{_name}__", f"__i{_name}__"):
        setattr(NumberBox, _form, _python_operator(f"__{_name}__"))
for _name in ("neg", "pos", "abs", "round", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(NumberBox, f"__{_name}__", _python_operator(f"__{_name}__"))


class _Digits(str):
    """The text of a value that needs a gradient."""

    def __float__(self) -> NoReturn:
        raise refusals.lost_under_transform("text and back")


def _keeping_digits(name: str) -> Method:
    def run(text: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(str, name)(text, *args, **kwargs)
        return _Digits(result) if isinstance(result, str) else type(result)(map(_Digits, result))

    return run


for _name in ("strip", "lstrip", "rstrip", "replace", "removeprefix", "removesuffix", "lower", "upper", "__getitem__"):
    setattr(_Digits, _name, _keeping_digits(_name))
for _name in ("split", "rsplit", "splitlines", "partition", "rpartition"):
    setattr(_Digits, _name, _keeping_digits(_name))


def boxed(x: Any, kind: Kind | None = None) -> Any:
    """Makes a box of a Tensor that nothing else holds. `Kind.WEAK` asks for a Python number."""
    if isinstance(x, Tensor):
        if kind is Kind.WEAK and x.dtype in (FLOAT, COMPLEX):
            x.__class__, x._data = NumberBox, (_Float if x.dtype == FLOAT else _Complex)(x._data)
        else:
            x.__class__ = Box if x.kind is Kind.ARRAY else ScalarBox
    return x


def unboxed(x: Any) -> Any:
    """The value that a box stands for, on the same memory."""
    return x._value if isinstance(x, Box) else x


def _as_scalar(x: NumberBox) -> Any:
    return boxed(wrap(x.dtype.type(x._data), x._edge))


def _promoted(op: Op, operands: Sequence[Any], attrs: Attrs) -> Sequence[Any]:
    """With each Python number as a NumPy scalar of the dtype that NumPy would give it here."""
    if NumberBox not in map(type, operands):
        return operands
    dtypes: Sequence[Any] = [None] * len(operands)
    if op.operand_dtypes:
        types = (weak(x.dtype) if type(x) is NumberBox else describe(getattr(x, "_data", x)) for x in operands)
        dtypes = op.operand_dtypes(*types, **attrs)
    return [
        cast(_as_scalar(x), dtype=dtype or x.dtype, kind=Kind.SCALAR) if type(x) is NumberBox else x
        for x, dtype in zip(operands, dtypes, strict=True)
    ]


def _ends_a_swap_of_rows(array: Box, key: int, row: Any) -> bool:
    """Whether this is the second half of `a[i], a[j] = a[j], a[i]`, which is how NumPy shuffles what is no ndarray."""
    if not (type(row) is Box and row._buffer is array._buffer and row._view and row._view.version != row._version):
        return False
    target = array._data[key]
    return not np.shares_memory(target, row._data) and np.array_equal(target, row._data, equal_nan=True)
