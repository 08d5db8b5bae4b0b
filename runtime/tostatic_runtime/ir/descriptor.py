"""What is known of a value before the program runs, and how two such descriptions merge."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from . import sizes
from .sizes import RAGGED, UNSET, Dim, Shape

DType = np.dtype[Any]
BOOL, INT, FLOAT, COMPLEX = (np.dtype(name) for name in ("bool", "int64", "float64", "complex128"))
WEAK_DTYPES: dict[type, DType] = {bool: BOOL, int: INT, float: FLOAT, complex: COMPLEX}
MAX_INT = 2**63 - 1


class Kind(enum.Enum):
    """The sort of Python object that a value is when NumPy computes it."""

    ARRAY = "array"  # an ndarray, of any rank
    SCALAR = "scalar"  # a NumPy scalar: immutable
    WEAK = "weak"  # a Python bool, int, float or complex: it takes the other operand's dtype
    LIST = "list"  # a tensor array: a sequence of values of one dtype and rank, where None is an empty slot
    OBJECT = "object"  # any Python object, such as an error, which only kernels on the host look into


class Tracking(enum.IntEnum):
    """How a value relates to the eager tape. A result takes the highest of its operands'."""

    PLAIN = 0
    TENSOR = 1  # computed from a Tensor
    GRADIENT = 2  # computed from a Tensor that needs a gradient


@dataclass(frozen=True, slots=True)
class Descriptor:
    """The type of a value. For a tensor array, `dtype`, `shape` and `item_kind` describe its items."""

    kind: Kind
    dtype: DType
    shape: Shape = ()
    tracking: Tracking = Tracking.PLAIN
    item_kind: Kind | None = None
    known: Dim | None = field(default=None, compare=False)  # an integer scalar's value, as a size
    device: Any = None  # the `Device` that it belongs to; None for the CPU

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def is_like(self, other: Descriptor) -> bool:
        """Whether they agree in kind, dtype and rank, as values that meet must."""
        is_same_kind = self.kind is other.kind and self.item_kind is other.item_kind
        return is_same_kind and self.dtype == other.dtype and self.ndim == other.ndim

    @property
    def stop_gradient(self) -> bool:
        return self.tracking < Tracking.GRADIENT

    @property
    def is_tensor(self) -> bool:
        """Whether eager code holds it, or its items, as a Tensor. A tracked Python number is still a number."""
        return self.tracking > Tracking.PLAIN and Kind.WEAK not in (self.kind, self.item_kind)

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.ARRAY, Kind.SCALAR, Kind.WEAK) and not self.shape and self.dtype.kind in "iu"

    def but(self, **changes: Any) -> Descriptor:
        """A descriptor for another value: this one with `changes`, and nothing known of the value itself."""
        if not changes and self.known is None:
            return self
        kept = {"kind": self.kind, "dtype": self.dtype, "shape": self.shape, "tracking": self.tracking}
        return Descriptor(**{**kept, "item_kind": self.item_kind, "device": self.device, **changes})

    def keeping_sizes(self, keep: Callable[[Dim], bool]) -> Descriptor:
        """This descriptor with `RAGGED` for each size that is not kept."""
        return self.but(shape=tuple(dim if keep(dim) else RAGGED for dim in self.shape))

    def with_symbols(self) -> Descriptor:
        """This descriptor with a new symbol for each `RAGGED`. A tensor array keeps them, as its items may differ."""
        if self.kind is Kind.LIST:
            return self
        return self.but(shape=tuple(sizes.fresh() if dim == RAGGED else dim for dim in self.shape))

    def item(self) -> Descriptor:
        """The descriptor of one item read from this tensor array."""
        shape = tuple(sizes.fresh() if dim in (RAGGED, UNSET) else dim for dim in self.shape)
        return self.but(kind=self.item_kind, shape=shape, item_kind=None)

    def __str__(self) -> str:
        if self.kind is Kind.LIST:
            return f"list[{self.but(kind=self.item_kind)}]"
        if self.kind is Kind.OBJECT:
            return "object"
        if self.kind is Kind.WEAK:
            return python_type(self.dtype).__name__
        name = "b8" if self.dtype == BOOL else f"{self.dtype.kind}{8 * self.dtype.itemsize}"
        return name if self.kind is Kind.SCALAR else f"{name}[{','.join(map(str, self.shape))}]"


class Described:
    """Has an array's attributes, which it reads from its descriptor, `type`."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def type(self) -> Descriptor: ...

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def kind(self) -> Kind:
        return self.type.kind


OBJECT = Descriptor(Kind.OBJECT, np.dtype(object))


def weak(dtype: DType, known: Dim | None = None) -> Descriptor:
    return Descriptor(Kind.WEAK, dtype, known=known)


def array(dtype: DType, shape: Shape) -> Descriptor:
    return Descriptor(Kind.ARRAY, dtype, shape)


def computed(dtype: DType, shape: Shape, known: Dim | None = None) -> Descriptor:
    """The result of a ufunc or a reduction, which is a NumPy scalar when it has no axes."""
    return Descriptor(Kind.ARRAY if shape else Kind.SCALAR, dtype, shape, known=known)


def describe(data: Any) -> Descriptor:
    """The descriptor of an ndarray, a NumPy scalar or a Python number."""
    if isinstance(data, np.ndarray | np.generic):
        kind, dtype, shape = Kind.ARRAY if isinstance(data, np.ndarray) else Kind.SCALAR, data.dtype, data.shape
    else:
        kind, dtype, shape = Kind.WEAK, WEAK_DTYPES[type(data)], ()
    return Descriptor(kind, dtype, shape, known=int(data) if not shape and dtype.kind in "iu" else None)


def python_type(dtype: DType) -> type:
    """The Python number that a weak value of this dtype is."""
    return type(dtype.type(0).item())


def promoted(*types: Descriptor) -> DType:
    """`np.result_type` of values with these descriptors."""
    return np.result_type(*(python_type(x.dtype)() if x.kind is Kind.WEAK else x.dtype for x in types))


def real_dtype(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype


def conform(data: Any, kind: Kind) -> Any:
    """`data` as the sort of object that `kind` names."""
    if kind is Kind.ARRAY:
        return np.asarray(data)
    if kind is Kind.SCALAR:
        return data if isinstance(data, np.generic) else np.asarray(data)[()]
    return data.item() if kind is Kind.WEAK and isinstance(data, np.ndarray | np.generic) else data


def join_dims(a: Dim, b: Dim, in_list: bool) -> Dim:
    if a == b or b == UNSET:
        return a
    if a == UNSET:
        return b
    return RAGGED if in_list else sizes.fresh()


def join(a: Descriptor, b: Descriptor) -> Descriptor:
    """The descriptor of a value that is `a` on one path and `b` on another: unequal sizes become unknown."""
    if not a.is_like(b):
        raise TypeError(f"paths that meet must agree in kind, dtype and rank, but one gives {a} and another {b}")
    shape = tuple(join_dims(m, n, a.kind is Kind.LIST) for m, n in zip(a.shape, b.shape, strict=True))
    return a.but(shape=shape, tracking=max(a.tracking, b.tracking), device=a.device or b.device)


def widen(carry: Descriptor, start: Descriptor, yielded: Descriptor) -> Descriptor:
    """A loop carry's descriptor once its body has yielded. Equal to `carry` at the fixed point."""
    joined = join(carry, yielded)
    if carry.kind is Kind.LIST:
        return joined
    # A size that already differs from the loop's start is the carry's own symbol, and stands for any size.
    dims = zip(carry.shape, start.shape, joined.shape, strict=True)
    return joined.but(shape=tuple(dim if dim != first else met for dim, first, met in dims))
