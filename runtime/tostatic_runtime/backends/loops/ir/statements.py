"""Statements, which nest in bodies and make up procedures.

Scalars and buffers are each defined once. A counted buffer starts with one reference. `Retain` adds one, and each is
given up by exactly one statement on every path: by `Free`, or by one that *consumes* it, as a yield does.

Every statement tells what it reads, defines, writes and consumes, apart from what its bodies do. An error path is not
among those bodies: it is cold, and several statements may share it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ....errors import Source
from ....ir import Dim, Node, Shape, Size
from ....ir.sizes import Atom, atoms_of
from .arrays import LazyArray
from .expressions import Access, Buffer, Expr, Ownership, Polynomial, Scalar, Uniform, accesses, cost, subexpressions


class Reference(NamedTuple):
    """An array or a tensor array that enters a body. It defines a buffer, and scalars for some sizes, by axis."""

    buffer: Buffer
    rank: int = 0
    lengths: Mapping[int, Scalar] = {}
    strides: Mapping[int, Scalar] = {}


Name: TypeAlias = Atom | Buffer
Binding: TypeAlias = Scalar | Reference
Passed: TypeAlias = Uniform | LazyArray | Buffer  # a scalar; an array or a host object; a tensor array
Operand: TypeAlias = Expr | LazyArray | Buffer | Dim


class Statement:
    may_raise = False  # an error other than running out of memory, after which the caller sees what has been stored
    is_barrier = False  # No work may be put off past it.

    def operands(self) -> Iterable[Operand]:
        return ()

    def bindings(self) -> Iterable[Binding]:
        """What it defines for the statements after it."""
        return ()

    def written(self) -> Iterable[Buffer]:
        return ()

    def consumed(self) -> Iterable[Buffer]:
        """One buffer for each reference that it gives up."""
        return ()

    def bodies(self) -> Sequence[Body]:
        return ()

    def walk(self) -> Iterator[Statement]:
        yield self
        for body in self.bodies():
            yield from body.walk()

    def free_names(self) -> set[Name]:
        """What it needs from before it."""
        return names_in(*self.operands()).union(*(body.free_names() for body in self.bodies()))


@dataclass(eq=False)
class Body:
    """Its yields consume a reference each. A loop's body also gives `proceeds`: whether the loop goes on."""

    arguments: list[Binding] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    yields: list[Passed] = field(default_factory=list)
    proceeds: Uniform | None = None

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield from statement.walk()

    def walk_bodies(self) -> Iterator[Body]:
        """Every body inside it, and then itself. The caller may change each one that it has been given."""
        for statement in self.statements:
            for body in statement.bodies():
                yield from body.walk_bodies()
        yield self

    def names_at_end(self) -> set[Name]:
        return names_in(*self.yields, self.proceeds or 0)

    def free_names(self) -> set[Name]:
        names = self.names_at_end()
        for statement in reversed(self.statements):
            names.difference_update(names_defined(statement.bindings()))
            names |= statement.free_names()
        return names.difference(names_defined(self.arguments))


@dataclass(eq=False, repr=False)
class Procedure:
    """`numbers` is the counter from which new scalars and buffers get their names."""

    name: str
    body: Body
    numbers: Iterator[int]

    def roots(self) -> list[Body]:
        """Its body, and that of each of its error paths."""
        found, seen = [self.body], set()
        for body in found:
            for statement in body.walk():
                if isinstance(statement, Fallible) and (path := statement.error_path) and path not in seen:
                    seen.add(path)
                    found.append(path.body)
        return found


# Scalars and memory


@dataclass(eq=False)
class Let(Statement):
    result: Scalar
    value: Expr

    def operands(self) -> Iterable[Operand]:
        return (self.value,)

    def bindings(self) -> Iterable[Binding]:
        return (self.result,)


@dataclass(eq=False)
class StoreElement(Statement):
    target: LazyArray
    value: Expr

    def operands(self) -> Iterable[Operand]:
        return self.target, self.value

    def written(self) -> Iterable[Buffer]:
        return (self.target.buffer,)


@dataclass(eq=False)
class ConstantArray(Statement):
    buffer: Buffer
    data: np.ndarray[Any, Any]

    def bindings(self) -> Iterable[Binding]:
        return (Reference(self.buffer),)


@dataclass(eq=False)
class Allocate(Statement):
    """Uninitialised memory. A buffer `on_stack` has no references, and lasts until its body ends."""

    buffer: Buffer
    on_stack: bool = False

    def operands(self) -> Iterable[Operand]:
        return self.buffer.shape

    def bindings(self) -> Iterable[Binding]:
        return (Reference(self.buffer),)


@dataclass(eq=False)
class Retain(Statement):
    buffer: Buffer

    def operands(self) -> Iterable[Operand]:
        return (self.buffer,)


@dataclass(eq=False)
class Free(Statement):
    """Gives up a reference. If that `is_last`, nothing else can still refer to the memory."""

    buffer: Buffer
    is_last: bool = False

    def operands(self) -> Iterable[Operand]:
        return (self.buffer,)

    def consumed(self) -> Iterable[Buffer]:
        return (self.buffer,)


@dataclass(eq=False)
class Unshare(Statement):
    """Copy on write: trades a reference to a dense array for the only one to a buffer with the same elements."""

    result: Buffer
    source: LazyArray
    is_barrier = True  # It tests a count of references, which a `Free` that is put off would leave too high.

    def operands(self) -> Iterable[Operand]:
        return (self.source,)

    def bindings(self) -> Iterable[Binding]:
        return (Reference(self.result),)

    def consumed(self) -> Iterable[Buffer]:
        return (self.source.buffer,)


# Work on whole arrays


@dataclass(eq=False)
class Stage(Statement):
    """Stores `source` in `target`. With a `combiner` it is a reduction, along the axes where the target's stride is 0.

    Stages of one `disjoint_group` are known to write different elements. The source of one that `is_masked` is
    `where(mask, new, target)`, and only the elements under the mask are stored. One that `is_isolated` is never fused.
    """

    target: LazyArray
    source: LazyArray
    node: Node | None = None
    why: str = ""
    combiner: str = ""
    disjoint_group: object = None
    is_masked: bool = False
    is_isolated: bool = False

    def __post_init__(self) -> None:
        self.shape, self.output = self.source.shape, self.target.buffer
        self.store, self.loads = self.target.view, list(dict.fromkeys(accesses(self.source.expr)))
        self.cost = cost(self.source.expr) + 1

    def operands(self) -> Iterable[Operand]:
        return self.target, self.source

    def written(self) -> Iterable[Buffer]:
        return (self.output,)

    def free_names(self) -> set[Name]:
        return self._names.copy()

    @functools.cached_property
    def _names(self) -> set[Name]:
        return super().free_names()


class TileMemory(NamedTuple):
    """Where each thread keeps one tile of a buffer that never exists whole."""

    scratch: Buffer  # a row for each thread
    row_size: Dim


@dataclass(eq=False)
class FusedKernel(Statement):
    """Loop nests that share their leading axes, the *rows*. The stages of a nest share an index.

    The rows are cut into `tasks` of `span` rows, which may run at once. A task runs every nest on `tile` rows (0: all
    of them), and then on the next. Each task sums across its rows into its own row of a buffer in `partials`.

    Buffers in `registers` and `tiles` exist only inside the kernel. One in `reuses` takes over the memory of another.
    """

    rows: Dim
    nests: list[list[Stage]]
    tasks: Dim = 1
    span: Dim = 0
    partials: dict[Buffer, Buffer] = field(default_factory=dict)
    tile: int = 0
    registers: list[Buffer] = field(default_factory=list)
    tiles: dict[Buffer, TileMemory] = field(default_factory=dict)
    reuses: dict[Buffer, Buffer] = field(default_factory=dict)
    is_barrier = True

    @property
    def stages(self) -> list[Stage]:
        return [stage for nest in self.nests for stage in nest]

    def operands(self) -> Iterable[Operand]:
        tiles = [x for scratch, row_size in self.tiles.values() for x in (scratch, scratch.shape[1], row_size)]
        partials = [x for total, partial in self.partials.items() for x in (partial, total.size)]
        return self.rows, self.tasks, self.span, *tiles, *partials, *self.reuses.values()

    def bindings(self) -> Iterable[Binding]:
        return map(Reference, self.reuses)

    def written(self) -> Iterable[Buffer]:
        return [stage.output for stage in self.stages]

    def consumed(self) -> Iterable[Buffer]:
        return self.reuses.values()

    def free_names(self) -> set[Name]:
        names = super().free_names().union(*(stage.free_names() for stage in self.stages))
        return names.difference(self.registers, self.tiles, self.reuses)


@dataclass(eq=False)
class MatMul(Statement):
    """`result = a @ b`, or `result += a @ b`. `packed` holds `b` in the order that the machine multiplies by."""

    result: LazyArray
    a: LazyArray
    b: LazyArray
    node: Node | None = None
    accumulates: bool = False
    packed: Buffer | None = None

    def operands(self) -> Iterable[Operand]:
        return self.result, self.a, self.b, self.packed or 0

    def written(self) -> Iterable[Buffer]:
        return (self.result.buffer,)


@dataclass(eq=False)
class Intrinsic(Statement):
    """A routine that each machine implements, such as a sort. It may keep a reference to a buffer in `keeps`."""

    name: str
    arguments: Sequence[Passed]
    results: Sequence[Binding] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    writes: Sequence[Buffer] = ()
    consumes: Sequence[Buffer] = ()
    keeps: Sequence[Buffer] = ()

    def operands(self) -> Iterable[Operand]:
        return self.arguments

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def written(self) -> Iterable[Buffer]:
        return self.writes

    def consumed(self) -> Iterable[Buffer]:
        return self.consumes


# Control


class FixedError(NamedTuple):
    """An error that no kernel raises. Its message has a `{}` for each operand of the check."""

    error: type[Exception]
    message: str = ""
    source: Source | None = None


@dataclass(eq=False)
class ErrorPath:
    """A lowered landing pad. Its body has the error as an argument, if it needs that, and yields to `target`'s handler.

    It runs `within` the innermost `TryCatch` round the pad. Of the references held inside that, it `takes` some and the
    failed statement gives up the rest. At its end it `releases` what is held between there and `target`.
    With no target it ends in a statement that fails.
    """

    body: Body
    takes: Sequence[Buffer]
    within: TryCatch | None
    target: TryCatch | None
    releases: Sequence[Buffer] = ()

    @functools.cached_property
    def needs(self) -> set[Name]:
        return self.body.free_names()


@dataclass(eq=False, kw_only=True)
class Fallible(Statement):
    """If it fails, it `releases` references and takes its error path. With none, the procedure fails."""

    error_path: ErrorPath | None = None
    releases: Sequence[Buffer] = ()
    may_raise = True

    def free_names(self) -> set[Name]:
        return super().free_names().union(self.error_path.needs if self.error_path else ())


@dataclass(eq=False)
class Check(Fallible):
    """Fails unless `condition` holds. A node's error is the one that its kernel raises on `arguments`."""

    condition: Expr
    cause: Node | FixedError
    arguments: Sequence[Passed] = ()

    def operands(self) -> Iterable[Operand]:
        return self.condition, *self.arguments


@dataclass(eq=False)
class Safepoint(Fallible):
    """Fails if the host wants to interrupt the call."""


@dataclass(eq=False)
class CountWork(Statement):
    """In elements. Once there has been enough, the host is polled."""

    work: Dim

    def operands(self) -> Iterable[Operand]:
        return (self.work,)


@dataclass(eq=False)
class Conditional(Statement):
    condition: Expr
    then: Body
    otherwise: Body = field(default_factory=Body)
    results: Sequence[Binding] = ()
    is_unlikely: bool = False

    def operands(self) -> Iterable[Operand]:
        return (self.condition,)

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def bodies(self) -> Sequence[Body]:
        return self.then, self.otherwise


@dataclass(eq=False)
class TryCatch(Statement):
    """Gives what its body yields, or, after an error path that leads here, its handler. The body `takes` references."""

    body: Body
    handler: Body
    takes: Sequence[Buffer] = ()
    results: Sequence[Binding] = ()
    is_barrier = True  # An error drops the work that has been put off.

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def bodies(self) -> Sequence[Body]:
        return self.body, self.handler


@dataclass(eq=False)
class For(Statement):
    """Runs its body on `(index, *carries)` at most `count` times. The body yields the next carries.

    One that does not count its own work runs over an array, after a `CountWork` for all of it.
    """

    count: Dim
    starts: Sequence[Passed]
    body: Body
    results: Sequence[Binding] = ()
    counts_work: bool = True
    is_barrier = True

    def operands(self) -> Iterable[Operand]:
        return self.count, *self.starts

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def consumed(self) -> Iterable[Buffer]:
        return buffers_passed(self.starts)

    def bodies(self) -> Sequence[Body]:
        return (self.body,)


@dataclass(eq=False)
class CallProcedure(Fallible):
    """Consumes a reference to each array that it passes, even if it fails. It lends a donated buffer instead."""

    callee: Procedure
    arguments: Sequence[Passed]
    results: Sequence[Binding]
    is_barrier = True

    def operands(self) -> Iterable[Operand]:
        return self.arguments

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def written(self) -> Iterable[Buffer]:
        return [buffer for buffer in buffers_passed(self.arguments) if buffer.ownership is Ownership.DONATED]

    def consumed(self) -> Iterable[Buffer]:
        return [buffer for buffer in buffers_passed(self.arguments) if buffer.ownership is not Ownership.DONATED]


@dataclass(eq=False)
class CallHost(Fallible):
    """Has the host run a node's kernel, which may see or change the donated buffers in `exposes`."""

    node: Node
    arguments: Sequence[Passed]
    results: Sequence[Binding] = ()
    exposes: Sequence[Buffer] = ()
    is_fallback: bool = False  # it runs only in a case that native code does not handle
    is_barrier: bool = False

    def operands(self) -> Iterable[Operand]:
        return *self.arguments, *self.exposes

    def bindings(self) -> Iterable[Binding]:
        return self.results

    def written(self) -> Iterable[Buffer]:
        return self.exposes


def buffers_passed(items: Iterable[Passed]) -> list[Buffer]:
    groups = (x.buffers if isinstance(x, LazyArray) else [x] if isinstance(x, Buffer) else () for x in items)
    return [buffer for group in groups for buffer in group]


def names_defined(bindings: Iterable[Binding]) -> Iterator[Name]:
    for binding in bindings:
        if isinstance(binding, Scalar):
            yield binding.atom
        else:
            yield binding.buffer
            yield from (scalar.atom for scalar in (*binding.lengths.values(), *binding.strides.values()))


def names_in(*operands: Operand) -> set[Name]:
    names: set[Name] = set()
    dims: list[Dim] = []
    for operand in operands:
        if isinstance(operand, Buffer):
            names.add(operand)
        elif isinstance(operand, int | Size):
            dims.append(operand)
        else:
            shape: Shape = operand.shape if isinstance(operand, LazyArray) else ()
            dims += shape
            for expr in subexpressions(operand.expr if isinstance(operand, LazyArray) else operand):
                if isinstance(expr, Scalar):
                    names.add(expr.atom)
                elif isinstance(expr, Polynomial):
                    dims.append(expr.size)
                elif isinstance(expr, Access):
                    names.update([expr.buffer] if expr.buffer else ())
                    dims += expr.offset, *expr.strides
    return names.union(atoms_of(*(dim for dim in dims if isinstance(dim, Size))))
