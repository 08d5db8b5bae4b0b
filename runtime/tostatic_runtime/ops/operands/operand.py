"""The base of everything that stands in for an ndarray: eager Tensors, and values being traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from ...errors import HostCallCure, UnsupportedError
from ...ir import Described, Descriptor, DType, Kind, Op, Value, active
from ...ir.descriptor import WEAK_DTYPES
from .dispatch import COMPOSITIONS, call_numpy

Method = Callable[..., Any]


def _operator(fn: Any) -> Method:
    return lambda *operands: COMPOSITIONS[fn].run(*operands)


def _call(fn: Any) -> Method:
    """An operator that a tracer sees as a call, since its layout or its errors do not follow from its ops."""
    return lambda *operands: call_numpy(fn, operands, {}) if active.tracer else COMPOSITIONS[fn].run(*operands)


def _reflected(fn: Any) -> Method:
    return lambda self, other: COMPOSITIONS[fn].run(other, self)


def _binary(name: str) -> Method:
    """`operator` has every special name but the reflected ones."""
    return (
        _operator(getattr(operator, name))
        if hasattr(operator, name)
        else _reflected(getattr(operator, f"__{name[3:]}"))
    )


def _method(name: str) -> Method:
    method = getattr(np.ndarray, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return call_numpy(method, args, kwargs)

    call.__name__, call.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return call


def _about_memory(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise UnsupportedError(
            f"`.{name}` is about an array's memory, which tostatic lays out as it sees fit.",
            HostCallCure("use it on `.numpy()` of a Tensor, or inside `ts.host_call`."),
        )

    return property(refuse)


def unknown_layout() -> UnsupportedError:
    cause = "This depends on how an array lies in memory, which is not known here."
    return UnsupportedError(cause, 'use order "C" or "F", or take a `.copy()` of the array first.')


def _by_name(make: Callable[[str], Any]) -> Any:
    """In a class body, stands for `make(name)` under each name that it is given."""

    class Placeholder:
        def __set_name__(self, owner: type, name: str) -> None:
            setattr(owner, name, make(name))

    return Placeholder()


class Operand:
    """Turns ndarray's operators and methods, and NumPy's protocols, into calls of ops.

    A subclass gives `shape`, `dtype`, `kind` and, if it can be written to, `_assign`.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, or weak integer operands for sizes known only at run time."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _assign(self, new: Any) -> None:
        """Overwrite this array, and what it is a view of, with `new`, which has its dtype and shape."""
        raise TypeError(f"a {type(self).__name__} cannot be written to")

    def _write(self, op: Op, new: Any, /, *operands: Any, **attrs: Any) -> None:
        """Overwrite a part of this array, as `update` or `scatter` does."""
        self._assign(op(self, new, *operands, **attrs))

    def _axes_in_memory(self) -> tuple[tuple[int, ...], bool | None]:
        """Its axes from the longest stride to the shortest, and whether it is known to be dense in that order."""
        raise unknown_layout()

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[k] for k in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return call_numpy(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_numpy(fn, args, kwargs)

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    @property
    def size(self) -> Any:
        return call_numpy(np.size, (self,), {})

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        Flat(self)[:] = values

    def is_integer(self) -> Any:
        return call_numpy(float.is_integer, (self,), {})

    def bit_count(self) -> Any:
        return call_numpy(int.bit_count, (self,), {})

    T: Any = property(_operator(np.transpose))
    mT: Any = property(_operator(np.matrix_transpose))
    real: Any = property(_operator(np.real), lambda self, new: self.real.__setitem__(..., new))
    imag: Any = property(_operator(np.imag), lambda self, new: self.imag.__setitem__(..., new))

    __getitem__, __setitem__ = _call(operator.getitem), _call(operator.setitem)
    __neg__, __pos__, __invert__ = _operator(operator.neg), _operator(operator.pos), _operator(operator.invert)
    __abs__, __round__ = _operator(abs), _operator(round)
    __floor__, __ceil__, __trunc__ = _operator(math.floor), _operator(math.ceil), _operator(math.trunc)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __divmod__, __rdivmod__ = _operator(divmod), _reflected(divmod)
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _by_name(_binary)
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _by_name(_binary)
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _by_name(_binary)
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rmatmul__ = __imatmul__ = _by_name(_binary)
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _by_name(_binary)
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _by_name(_binary)

    all = any = argmax = argmin = argpartition = argsort = astype = choose = clip = compress = _by_name(_method)
    conj = conjugate = copy = cumprod = cumsum = diagonal = dot = fill = flatten = max = mean = _by_name(_method)
    min = nonzero = partition = prod = put = ravel = repeat = reshape = round = searchsorted = _by_name(_method)
    sort = squeeze = std = sum = swapaxes = take = trace = transpose = var = view = _by_name(_method)
    base = byteswap = ctypes = flags = resize = setflags = strides = tobytes = tofile = _by_name(_about_memory)


class ValueOperand(Described, Operand):
    """An operand that stands for an IR value."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        raise NotImplementedError

    @property
    def type(self) -> Descriptor:
        return self.value.type


class Flat:
    """An array's `.flat`: its elements in C order, to read, write or iterate."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return operator.index(self.base.size)

    def __iter__(self) -> Any:
        return iter(self.base.ravel())

    __getitem__ = _operator(operator.getitem)
    __setitem__ = _call(operator.setitem)

    def copy(self) -> Any:
        return self.base.flatten()


def kind_of(x: Any) -> Kind:
    if isinstance(x, Operand):
        return x.kind
    return Kind.WEAK if type(x) in WEAK_DTYPES else Kind.SCALAR if isinstance(x, np.generic) else Kind.ARRAY
