"""Cuts a kernel's rows into tasks for the threads.

The cut depends on the sizes alone, so a sum is the same for any number of threads.
"""

from __future__ import annotations

from ....analysis.cost import likely_elements, likely_size
from ....ir import Dim
from ..ir.builder import StatementBuilder
from ..ir.expressions import Expr, apply, integer
from ..ir.statements import Body, Conditional, FusedKernel
from .rows import likely_row_bytes, sums_across_rows, work
from .sites import KernelSite

_TASK_WORK = 2**17  # in instructions on one 32-bit lane: a few microseconds
_MOST_TASKS = 64
_GRANULE = 32  # Rows that go into vector lanes are cut in multiples of this.


def parallelize(site: KernelSite) -> None:
    kernel = site.kernel
    kernel.tasks, kernel.span = _cut(kernel, site.builder)
    for stage in sums_across_rows(kernel) if kernel.tasks != 1 else ():
        total = stage.output
        fits_stack = isinstance(total.size, int) and total.size <= 4 and not isinstance(kernel.tasks, int)
        kernel.partials[total] = site.temporary(total.dtype, (_MOST_TASKS if fits_stack else kernel.tasks, total.size))


def _cut(kernel: FusedKernel, builder: StatementBuilder) -> tuple[Dim, Dim]:
    """The number of tasks, and of rows in each."""
    rows, total = kernel.rows, work(kernel)
    granule = _GRANULE if likely_row_bytes(kernel) < 256 else 1
    if isinstance(total, int) and isinstance(rows, int):
        wanted = 1 << max(min(total // _TASK_WORK, _most_tasks(kernel), rows), 1).bit_length() - 1
        span = -(-rows // (wanted * granule)) * granule
        return -(-rows // span), span
    granules = builder.let(_ceil_divide(integer(rows), integer(granule)))
    with builder.inside(Body()) as many:
        even = apply("bitwise_and", apply("floor_divide", total, _TASK_WORK), -2)
        each = builder.let(_ceil_divide(granules, builder.let(apply("minimum", even, _most_tasks(kernel)))))
        many.yields = [builder.let(_ceil_divide(granules, each)), each]
    results = builder.scalar(), builder.scalar()
    is_large = apply("greater_equal", total, 2 * _TASK_WORK)
    builder.append(Conditional(is_large, many, Body(yields=[integer(1), granules]), results))
    return builder.dim(results[0], is_length=True), builder.dim(results[1]) * granule


def _most_tasks(kernel: FusedKernel) -> int:
    """Each task has its own copy of a total across rows, which must stay small beside its share of the input."""
    totals = sums_across_rows(kernel)
    shares = [likely_elements(stage.shape) // max(likely_size(stage.output.size), 1) // 16 for stage in totals]
    return max(min([_MOST_TASKS, *shares]), 2)


def _ceil_divide(count: Expr, divisor: Expr) -> Expr:
    return count if divisor == integer(1) else apply("divide_up", count, divisor)
