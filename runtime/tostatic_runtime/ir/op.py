"""The record that defines an op, and how a call to one finds its way to NumPy, the tape or a program."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from .axes import Labels, Shapes, broadcasting
from .descriptor import Descriptor, DType

if TYPE_CHECKING:
    from .graph import Node
    from .regions import RegionView
    from .schema import Schema

Attrs = dict[str, Any]
Errors = tuple[type[BaseException], ...]
REGISTRY: dict[str, Op] = {}


class Tracer(Protocol):
    """Takes over every op that its thread calls, to add it to a program."""

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any: ...

    def call(self, compose: Callable[..., Any], fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call of one of NumPy's functions, which `compose(fn, args, kwargs)` makes out of ops."""
        return compose(fn, args, kwargs)

    def only_if(self, condition: Any, effect: Callable[[], Any]) -> None:
        """Stage the ops that `effect` calls under a run-time condition."""
        raise NotImplementedError

    def hides(self, warning: Warning) -> bool:
        """Whether the traced code has set a filter that ignores this warning."""
        return False

    def warning_filters(self) -> tuple[Any, ...]:
        """Those that the traced code has set, as `ops/primitives/filters.py` spells them."""
        return ()

    def is_first_pass(self) -> Any:
        """Whether this run of the program has come to the user's current line for the first time."""
        return True

    def scope(self) -> int | None:
        """Names the innermost branch or loop body that is being traced, if there is one."""


class _Active(threading.local):
    tracer: Tracer | None = None


active = _Active()


class tracing:
    """Sets this thread's tracer for the length of a `with` block.

    Not a generator: one that Ctrl-C had left suspended would bring its dead tracer back when it was collected.
    """

    def __init__(self, tracer: Tracer | None) -> None:
        self.tracer = tracer

    def __enter__(self) -> None:
        self.previous, active.tracer = active.tracer, self.tracer

    def __exit__(self, *error: object) -> None:
        active.tracer = self.previous


class Dispatching:
    """An operand that runs ops itself when nothing is being traced, as an eager Tensor does."""

    __slots__ = ()

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        raise NotImplementedError


def never(node: Node) -> Errors:
    return ()


def any_error(node: Node) -> Errors:
    return (Exception,)


def structural(*operands: Any, **attrs: Any) -> NoReturn:
    """The kernel and the descriptor rule of an op that has none."""
    raise TypeError("this op is built by the Builder and run by a back end")


class Cost(enum.IntEnum):
    """The work for each element of an op's result."""

    FREE = 0  # a view, a size or a formula of the position
    CHEAP = 1  # an instruction or two
    MODERATE = 2  # a division, or a few instructions
    COSTLY = 3  # a root, or a polynomial that vectorises on real numbers, such as that of `exp`
    HEAVY = 4  # anything else


class ComplexRule(enum.Flag):
    """What an op's gradient rule means on complex numbers, whose gradient is `d/dre + 1j * d/dim`."""

    NONE = 0  # nothing: such a gradient is refused
    HOLOMORPHIC = 1  # it multiplies by the op's complex derivative, so its caller conjugates what goes in and comes out
    ADJOINT = 2  # it takes and gives gradients as they are, as the rules of `abs`, `conj` and `eigh` must
    REAL_SLOPES = HOLOMORPHIC | ADJOINT  # the op only moves, picks and adds elements, so the two are the same


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One primitive. Operands are positional values; attributes are keywords that are fixed when it is traced.

    Its rules:

    kernel(*operands, **attrs): computes it with NumPy, and writes to no operand.
    infer(*descriptors, **attrs): its result's descriptor; raises NumPy's error if it must fail.
    gradient(wanted, g, out, *operands, **attrs): a gradient or None for each operand, in ordinary NumPy code.
        `wanted` says which ones will be used. The caller undoes broadcasting and casts. An op without
        this rule refuses to pass a gradient; a float result that has none returns Nones.
    decomposition(*operands, **attrs): the op in terms of simpler ones, for a back end that lacks it.
    raises(node): the errors that this node may still raise when it runs. Such a node is never dropped. Handlers are
        chosen by these classes, so they must be exact; `Exception` and `BaseException` stand for any subclass.
    operand_dtypes(*descriptors, **attrs): the dtype that each operand is cast to before the op enters a
        program (None: as it is), so that no back end knows NumPy's promotion rules.
    write_back(base, new, *other operands, **attrs): marks an op whose array result NumPy gives as a view of
        its first operand, and gives that operand's value after `new` is written through the view.
    bind(**attrs): a quicker kernel for calling many times, on operands that nothing else holds. It gives a tuple.
    axes(shapes, result's shape, **attrs): its axis signature, or None if it has none for these. See `ir/axes.py`.
    on_integers(*operands): the same op on Python ints and on sizes, if it keeps polynomials polynomials.

    Its facts, which passes ask for in place of its name:

    schema: what it may be given. An op without one cannot be saved.
    regions: the view of an op that owns blocks. See `ir/regions.py`.
    cost: the work for each element of its result.
    combiner: the elementwise op by which a reduction or a scan joins two elements.
    elementwise: each result element depends on the matching elements of the broadcast operands alone.
    linear: it is linear in its float operands together, so its gradient rule reads none of their values.
        Real factors are enough, so `conj` is linear.
    on_complex: what its gradient rule means on complex numbers.
    restrides: its result is always its first operand's memory, with another offset and other strides.
    rearranges: its result has each element of its first operand once, converted if its dtype is another.
    updates: it gives its first operand with a part replaced, so a back end may work in place.
    reads_elements: False if it looks only at sizes, lengths or layout.
    effect: it is seen from outside, so it runs once each time that it is reached, in order.
    warns: its kernel may give warnings, and takes the user's line for them as `source`.
    communicates: it exchanges data with other ranks, and so does its gradient.
    many: the kernel, `infer`, a call, `g` and `out` are all tuples, with None in `g` for an unused result.
    named_by: the attribute that holds the name which a user knows it by, if that is not `name`.
    """

    name: str
    kernel: Callable[..., Any]
    infer: Callable[..., Any]
    gradient: Callable[..., Sequence[Any]] | None = None
    _: KW_ONLY
    decomposition: Callable[..., Any] | None = None
    raises: Callable[[Node], Errors] = never
    operand_dtypes: Callable[..., Sequence[DType | None]] | None = None
    write_back: Callable[..., Any] | None = None
    bind: Callable[..., Callable[..., Any]] | None = None
    axes: Callable[..., Sequence[Labels] | None] | None = None
    on_integers: Callable[..., Any] | None = None
    schema: Schema | None = None
    regions: type[RegionView] | None = None
    cost: Cost = Cost.HEAVY
    combiner: Op | None = None
    elementwise: bool = False
    linear: bool = False
    on_complex: ComplexRule = ComplexRule.NONE
    restrides: bool = False
    rearranges: bool = False
    updates: bool = False
    reads_elements: bool = True
    effect: bool = False
    warns: bool = False
    communicates: bool = False
    many: bool = False
    named_by: str = ""

    def __post_init__(self) -> None:
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already an op named `{self.name}`, and saved programs find ops by name")

    @property
    def is_view(self) -> bool:
        """Whether NumPy gives its array result as a view of its first operand."""
        return self.write_back is not None

    def axis_signature(self, shapes: Shapes, result: Sequence[Any], attrs: Attrs) -> Sequence[Labels] | None:
        """The labels of each operand, then of the result."""
        rule = broadcasting if self.elementwise else self.axes
        return rule(shapes, result, **attrs) if rule else None

    def label(self, attrs: Attrs) -> str:
        """Its name in a message for the user."""
        return attrs[self.named_by] if self.named_by else self.name

    def __call__(self, /, *operands: Any, **attrs: Any) -> Any:
        if active.tracer is not None:
            return active.tracer.apply(self, operands, attrs)
        for operand in operands:
            if isinstance(operand, Dispatching):
                return operand._apply(self, operands, attrs)
        return self.kernel(*operands, **attrs)

    def results(self, operands: Sequence[Descriptor], attrs: Attrs) -> Sequence[Descriptor]:
        found = self.infer(*operands, **attrs)
        return found if self.many else [found]

    def __repr__(self) -> str:
        return self.name


class InternalOp(Op):
    """An op that no file names, such as one that a pass adds."""

    def __post_init__(self) -> None:
        """It stays out of the registry."""


def run_untraced(kernel: Callable[..., Any], /, *operands: Any, **attrs: Any) -> Any:
    """Call a kernel outside any trace that is open."""
    with tracing(None):
        return kernel(*operands, **attrs)


# The same with no floating-point warnings, which is how a program calls a kernel.
run_quietly = np.errstate(all="ignore")(run_untraced)
