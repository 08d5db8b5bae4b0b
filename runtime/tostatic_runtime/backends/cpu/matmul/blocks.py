"""The shared code between a call site and the kernels. It walks blocks, and packs operands in a workspace."""

from dataclasses import replace
from typing import NamedTuple

from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import maximum, minimum
from ..llvm.values import I64, PTR, Index, LLType, LLValue
from ..runtime import threads, workspace
from . import kernels, layout, packing
from . import plan as planning
from .layout import PACKED, TILE_ROWS, Matrix, Product
from .plan import (
    B_BLOCK_BYTES,
    DEEPEST_BLOCK,
    ROUTINES,
    TERM_PARTS,
    WIDEST_BLOCK,
    Plan,
)

_STRIP_ROWS = 8 * TILE_ROWS  # Rows of a block that are packed and multiplied together.
_STAGE_AT, _PACKED_A_AT = 282 * 1024, 485 * 1024  # In the workspace, which starts with the packed B.


class Job(NamedTuple):
    """The pointers that describe one multiplication."""

    numbers: LLValue  # `Product.numbers`, the count of batch axes, and each axis's size and three strides.
    a: LLValue
    b: LLValue
    c: LLValue
    routines: LLValue  # The address of each of `ROUTINES` that may be needed.
    plan: LLValue

    def routine(self, position: Index) -> LLValue:
        return self.routines.cast(PTR.pointer)[position]


def one_block(module: LLModule, element: LLType) -> None:
    """`(job, kernel, packer of B)`: all of a small product."""
    with layout.exported(module, "one_block", element, [PTR, I64, I64]) as fn:
        context, kernel, b_packer = fn.arguments
        job, p = _read_job(context, element)
        replace(p, b=_packed_if(fn, job, b_packer, p.b, p.k, p.n)).run(job.routine(kernel))


def split_terms(module: LLModule, element: LLType) -> None:
    """`(job)`: a row times a matrix, as partial sums that are as many for any number of threads."""
    with layout.exported(module, "split_terms", element, [PTR]) as fn:
        job, p = _read_job(fn.arguments[0], element)
        kernel = job.routine(ROUTINES.index(kernels.scaled_rows))
        partial = Matrix(workspace.part(fn, element, TERM_PARTS * kernels.LONGEST_VECTOR), p.n, 1)
        with threads.parallel_for(fn, TERM_PARTS, [fn.arguments[0], partial.pointer, kernel]) as body:
            context, sums, run = body.captured
            _sum_part(body.arguments[0], context, sums, run, element)
        ones = Matrix(layout.on_stack(fn, element, [1]), 0, 0)
        replace(p, a=ones, b=partial, k=TERM_PARTS).run(kernel)


def _sum_part(part: LLValue, context: LLValue, partial: LLValue, kernel: LLValue, element: LLType) -> None:
    fn, p = part.fn, _read_job(context, element)[1]
    first, stop = part * p.k // TERM_PARTS, (part + 1) * p.k // TERM_PARTS
    with fn.range(first, stop, kernels.LONGEST_VECTOR) as term:
        a, b, c = p.a.starting_at(0, term), p.b.starting_at(term, 0), Matrix(partial, p.n, 1).starting_at(part, 0)
        Product(a, b, c, 1, p.n, minimum(stop - term, kernels.LONGEST_VECTOR), term - first).run(kernel)


def plan_and_run(module: LLModule, element: LLType) -> None:
    """`(job, batch items)`, for a job that has no plan yet."""
    with layout.exported(module, "plan_and_run", element, [PTR, I64]) as fn:
        context, items = fn.arguments
        _, p = _read_job(context, element)
        needed = planning.needs(module, p)
        with fn.when(planning.is_one_block(module, p, items, needed)):
            kernel, b_packer = (planning.position(needed, among) for among in (planning.KERNELS, planning.B_PACKERS))
            fn.call(layout.shared(fn, one_block, element), None, context, kernel, b_packer)
            fn.ret()
        with fn.when(planning.splits_terms(p, items, needed)):
            fn.call(layout.shared(fn, split_terms, element), None, context)
            fn.ret()
        plan = planning.make_plan(module, p, items, needed)
        context.cast(PTR.pointer)[Job._fields.index("plan")] = layout.on_stack(fn, I64, plan)
        threads.run_tasks(fn, layout.shared(fn, task, element), context, plan.tasks)


def task(module: LLModule, element: LLType) -> None:
    """`(job, task, thread)`: one task's share of the blocks."""
    with layout.exported(module, "task", element, [PTR, I64, I64]) as fn:
        context, number, _ = fn.arguments
        job, p = _read_job(context, element)
        plan = Plan(*(job.plan.cast(I64.pointer)[i] for i in range(len(Plan._fields))))
        first = number * plan.blocks_per_task
        with fn.range(first, minimum(first + plan.blocks_per_task, plan.blocks)) as block:
            across, down = block % plan.column_blocks, block // plan.column_blocks
            item, top = down // plan.row_blocks, down % plan.row_blocks * plan.m_block
            tiles, width = planning.column_tiles(module, p), layout.tile_width(module, element)
            left, right = ((across + edge) * tiles // plan.column_blocks * width for edge in (0, 1))
            right = fn.select((across + 1).eq(plan.column_blocks), p.n, right)
            _multiply_block(fn, job, plan, _batch_item(fn, job, p, item), top, left, right - left)


def _read_job(context: LLValue, element: LLType) -> tuple[Job, Product]:
    job = Job(*(context.cast(PTR.pointer)[i] for i in range(len(Job._fields))))
    pointers = [pointer.cast(element.pointer) for pointer in (job.a, job.b, job.c)]
    return job, Product.of(pointers, [job.numbers.cast(I64.pointer)[i] for i in range(layout.PRODUCT_NUMBERS)])


def _batch_item(fn: LLFunction, job: Job, p: Product, item: LLValue) -> Product:
    batch = job.numbers.cast(I64.pointer) + layout.PRODUCT_NUMBERS
    rest, pointers = fn.variable(item), [fn.variable(pointer) for pointer in p.pointers]
    with fn.range(batch[0] - 1, -1, -1) as axis:
        numbers = batch + 1 + axis * 4
        left, size = rest.value, numbers[0]
        for position, pointer in enumerate(pointers, 1):
            pointer.value += left % size * numbers[position]
        rest.value = left // size
    return Product.of([pointer.value for pointer in pointers], p.numbers)


def _multiply_block(
    fn: LLFunction, job: Job, plan: Plan, p: Product, top: LLValue, left: LLValue, columns: LLValue
) -> None:
    bottom = minimum(top + plan.m_block, p.m)
    with fn.range(0, maximum(p.k, 1), plan.k_block) as term:
        depth = minimum(p.k - term, plan.k_block)
        start = term * maximum(p.n, fn.module.lanes(p.b.element)) + left * depth
        came_packed = fn.value(p.b.row_stride).eq(PACKED)
        b = _select(fn, came_packed, Matrix(p.b.pointer + start, PACKED, depth), p.b.starting_at(term, left))
        b = _packed_if(fn, job, plan.b_packer, b, depth, columns)
        with fn.range(top, bottom, _STRIP_ROWS) as row:
            a, c, rows = p.a.starting_at(row, term), p.c.starting_at(row, left), minimum(bottom - row, _STRIP_ROWS)
            _multiply_strip(fn, job, plan, Product(a, b, c, rows, columns, depth, term | p.accumulate))


def _packed_if(fn: LLFunction, job: Job, b_packer: Index, b: Matrix, k: Index, n: Index) -> Matrix:
    buffer = workspace.part(fn, b.element, B_BLOCK_BYTES // b.element.size + fn.module.lanes(b.element) * DEEPEST_BLOCK)
    packs = fn.value(b_packer) >= 0
    with fn.when(packs):
        fn.call(job.routine(b_packer), None, *b.arguments, k, n, buffer)
    return _select(fn, packs, Matrix(buffer, PACKED, k), b)


def _multiply_strip(fn: LLFunction, job: Job, plan: Plan, p: Product) -> None:
    """A C that is narrower than a vector, or whose rows are strided, is computed in a buffer and copied."""
    element, lanes = p.c.element, fn.module.lanes(p.c.element)
    stages = fn.value(plan.stages_c).ne(0)
    width = fn.select(stages, maximum(p.n, lanes), p.n)
    stage = Matrix(workspace.part(fn, element, _STRIP_ROWS * (WIDEST_BLOCK + lanes), offset=_STAGE_AT), width, 1)
    target = _select(fn, stages, stage, p.c)
    _multiply_rows(fn, job, plan, replace(p, c=target, n=width, accumulate=fn.select(stages, 0, p.accumulate)))
    with fn.when(stages):
        copy = fn.select(fn.value(p.accumulate).ne(0), *map(ROUTINES.index, (packing.add_to_c, packing.store_c)))
        fn.call(job.routine(copy), None, *p.c.arguments, p.m, p.n, stage.pointer)


def _multiply_rows(fn: LLFunction, job: Job, plan: Plan, p: Product) -> None:
    """The whole tiles of A may be packed; other rows are read where they are."""
    buffer = workspace.part(fn, p.a.element, _STRIP_ROWS * DEEPEST_BLOCK, offset=_PACKED_A_AT)
    packed_rows = fn.select(fn.value(plan.packs_a).ne(0), p.m - p.m % TILE_ROWS, 0)
    with fn.when(packed_rows > 0):
        fn.call(job.routine(ROUTINES.index(packing.pack_a)), None, *p.a.arguments, packed_rows, p.k, buffer)
    start = fn.variable(0)
    with fn.loop() as leave_if:
        row = start.value
        is_packed = row < packed_rows
        rows = fn.select(is_packed, TILE_ROWS, p.m - row)
        a = _select(fn, is_packed, Matrix(buffer + row * p.k, 1, TILE_ROWS), p.a.starting_at(row, 0))
        replace(p, a=a, c=p.c.starting_at(row, 0), m=rows).run(job.routine(plan.kernel))
        start.value = row + rows
        leave_if(row + rows >= p.m)


def _select(fn: LLFunction, condition: LLValue, first: Matrix, second: Matrix) -> Matrix:
    pointer, *strides = (fn.select(condition, *pair) for pair in zip(first.arguments, second.arguments, strict=True))
    return Matrix(pointer, strides[0], strides[1])
