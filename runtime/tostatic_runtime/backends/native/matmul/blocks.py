"""The task that works through blocks of a product: it packs operands on its own stack and calls a kernel."""

from dataclasses import replace
from typing import NamedTuple

from tostatic_runtime.backends.native.emit import Function, Module
from tostatic_runtime.backends.native.matmul import layout, packing
from tostatic_runtime.backends.native.matmul.layout import PACKED, TILE_ROWS, Matrix, Product
from tostatic_runtime.backends.native.matmul.plan import B_BLOCK_BYTES, DEEPEST_BLOCK, WIDEST_BLOCK, Plan
from tostatic_runtime.backends.native.values import I64, PTR, Index, Type, Value

_STRIP_ROWS = 8 * TILE_ROWS  # Rows of a block that are packed, multiplied and handed to the epilogue together.


class Job(NamedTuple):
    """The pointers that make up a task's context."""

    plan: Value
    kernel: Value
    a: Value
    b: Value
    c: Value
    epilogue: Value  # Null, or void(context, batch item, row start, row stop, column start, column stop).
    epilogue_context: Value


def task(module: Module, element: Type) -> None:
    with layout.exported(module, "blocks", element, [PTR, I64, I64]) as fn:
        context, number, _ = fn.arguments
        job = Job(*(context.cast(PTR.pointer)[i] for i in range(len(Job._fields))))
        plan = Plan(*(job.plan.cast(I64.pointer)[i] for i in range(len(Plan._fields))))
        first = number * plan.blocks_per_task
        with fn.range(first, fn.minimum(first + plan.blocks_per_task, plan.blocks)) as block:
            across, down = block % plan.column_blocks, block // plan.column_blocks
            item, row = down // plan.row_blocks, down % plan.row_blocks * plan.m_block
            column = across * plan.n_block
            columns = fn.select((across + 1).eq(plan.column_blocks), plan.n - column, plan.n_block)
            a, b, c = _operands(fn, job, plan, item, element)
            _multiply_block(
                fn, job, plan, Product(a, b, c, plan.m, columns, plan.k, plan.accumulate), item, row, column
            )


def _operands(fn: Function, job: Job, plan: Plan, item: Value, element: Type) -> tuple[Matrix, Matrix, Matrix]:
    """The matrices of one item of the batch."""
    rest = fn.variable(item)
    a, b, c = pointers = [fn.variable(pointer.cast(element.pointer)) for pointer in (job.a, job.b, job.c)]
    with fn.range(plan.batch_axes - 1, -1, -1) as axis:
        numbers = job.plan.cast(I64.pointer) + len(plan) + axis * 4
        left, size = rest.value, numbers[0]
        for position, pointer in enumerate(pointers, 1):
            pointer.value += left % size * numbers[position]
        rest.value = left // size
    return (
        Matrix(a.value, plan.a_row_stride, plan.a_column_stride),
        Matrix(b.value, plan.b_row_stride, plan.b_column_stride),
        Matrix(c.value, plan.c_row_stride, plan.c_column_stride),
    )


def _multiply_block(fn: Function, job: Job, plan: Plan, p: Product, item: Value, top: Value, column: Value) -> None:
    bottom = fn.minimum(top + plan.m_block, plan.m)
    with fn.range(0, fn.maximum(p.k, 1), plan.k_block) as term:
        depth = fn.minimum(p.k - term, plan.k_block)
        b = _block_of_b(fn, plan, p, term, depth, column)
        with fn.range(top, bottom, _STRIP_ROWS) as row:
            rows = fn.minimum(bottom - row, _STRIP_ROWS)
            strip = Product(
                p.a.starting_at(row, term), b, p.c.starting_at(row, column), rows, p.n, depth, term | p.accumulate
            )
            _multiply_strip(fn, job.kernel, plan, strip)
            with fn.when((term + depth).eq(p.k) & job.epilogue.ne(0)):
                fn.call(job.epilogue, None, job.epilogue_context, item, row, row + rows, column, column + p.n)


def _block_of_b(fn: Function, plan: Plan, p: Product, term: Value, depth: Value, column: Value) -> Matrix:
    element, lanes = p.b.element, fn.module.lanes(p.b.element)
    buffer = fn.stack(element, B_BLOCK_BYTES // element.size + lanes * DEEPEST_BLOCK)
    source = p.b.starting_at(term, column)
    packs, came_packed = _is_set(fn, plan.packs_b), fn.value(p.b.row_stride).eq(PACKED)
    with fn.when(packs):
        fn.call(layout.shared(fn, packing.pack_block, element), None, *source.arguments, depth, p.n, buffer)
    ready = p.b.pointer + (term * fn.maximum(plan.n, lanes) + column * depth)
    return Matrix(
        fn.select(packs, buffer, fn.select(came_packed, ready, source.pointer)),
        fn.select(packs, PACKED, source.row_stride),
        fn.select(packs | came_packed, depth, source.column_stride),
    )


def _multiply_strip(fn: Function, kernel: Value, plan: Plan, p: Product) -> None:
    """A C that is narrower than a vector, or whose rows are strided, is computed in a buffer and copied."""
    element, lanes = p.c.element, fn.module.lanes(p.c.element)
    stages = _is_set(fn, plan.stages_c)
    width = fn.select(stages, fn.maximum(p.n, lanes), p.n)
    stage = Matrix(fn.stack(element, _STRIP_ROWS * (WIDEST_BLOCK + lanes)), width, 1)
    target = _select(fn, stages, stage, p.c)
    _multiply_rows(fn, kernel, plan, replace(p, c=target, n=width, accumulate=fn.select(stages, 0, p.accumulate)))
    with fn.when(stages), fn.range(0, p.n) as column, fn.range(0, p.m) as row:
        total = fn.variable(stage.at(row, column).load())
        with fn.when(_is_set(fn, p.accumulate)):
            total.value += p.c.at(row, column).load()
        p.c.at(row, column).store(total.value)


def _multiply_rows(fn: Function, kernel: Value, plan: Plan, p: Product) -> None:
    """The whole tiles of a transposed A may be packed, each term by term; other rows are read where they are."""
    buffer = fn.stack(p.a.element, _STRIP_ROWS * DEEPEST_BLOCK)
    packed_rows = fn.select(_is_set(fn, plan.packs_a), p.m - p.m % TILE_ROWS, 0)
    with fn.when(packed_rows > 0), fn.range(0, p.k) as term, fn.range(0, packed_rows, TILE_ROWS) as row:
        (buffer + term * TILE_ROWS + row * p.k).store((p.a.at(0, term) + row).load(TILE_ROWS))
    start = fn.variable(0)
    with fn.loop() as leave_if:
        row = start.value
        is_packed = row < packed_rows
        rows = fn.select(is_packed, TILE_ROWS, p.m - row)
        a = _select(fn, is_packed, Matrix(buffer + row * p.k, 1, TILE_ROWS), p.a.starting_at(row, 0))
        replace(p, a=a, c=p.c.starting_at(row, 0), m=rows).run(kernel)
        start.value = row + rows
        leave_if(row + rows >= p.m)


def _select(fn: Function, condition: Value, first: Matrix, second: Matrix) -> Matrix:
    pointer, *strides = (fn.select(condition, *pair) for pair in zip(first.arguments, second.arguments, strict=True))
    return Matrix(pointer, strides[0], strides[1])


def _is_set(fn: Function, flag: Index) -> Value:
    return fn.value(flag).ne(0)
