"""The driver for passes that change one kernel at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ....ir import DType, Shape
from ..ir.builder import StatementBuilder
from ..ir.expressions import Buffer
from ..ir.statements import Allocate, Body, Free, FusedKernel, Statement

T = TypeVar("T", bound=Statement)


@dataclass
class KernelSite:
    """A kernel, with the allocations just before it and the frees just after. `builder` appends before the kernel."""

    kernel: FusedKernel
    allocations: dict[Buffer, Allocate]
    frees: dict[Buffer, Free]
    builder: StatementBuilder

    def temporary(self, dtype: DType, shape: Shape) -> Buffer:
        buffer = self.builder.buffer(dtype, shape)
        self.allocations[buffer], self.frees[buffer] = Allocate(buffer), Free(buffer, is_last=True)
        return buffer


def rewrite_kernels(body: Body, numbers: Iterator[int], rewrite: Callable[[KernelSite], None]) -> None:
    done: list[Statement] = []
    rest = body.statements[::-1]
    while rest:
        if not isinstance(kernel := rest.pop(), FusedKernel):
            done.append(kernel)
            continue
        allocations, frees = _pop_run(done, Allocate)[::-1], _pop_run(rest, Free)
        builder = StatementBuilder(numbers, done)
        site = KernelSite(kernel, {x.buffer: x for x in allocations}, {x.buffer: x for x in frees}, builder)
        rewrite(site)
        done += [*site.allocations.values(), kernel, *site.frees.values()]
    body.statements = done


def _pop_run(statements: list[Statement], kind: type[T]) -> list[T]:
    found = []
    while statements and isinstance(last := statements[-1], kind):
        found.append(last)
        statements.pop()
    return found
