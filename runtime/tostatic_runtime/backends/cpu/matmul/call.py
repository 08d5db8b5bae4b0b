"""What a call site emits."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..llvm.builder import LLFunction, LLModule
from ..llvm.indices import Flag, is_exactly, maximum, minimum
from ..llvm.values import I64, PTR, Index, LLType, LLValue
from ..runtime import threads
from . import blocks, layout, plan
from .layout import PACKED, Matrix, Product, Routine


def matmul(
    fn: LLFunction,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    m: Index,
    n: Index,
    k: Index,
    *,
    batch: Sequence[Index] = (),
    accumulate: bool = False,
) -> None:
    """Emit `C = A B` or `C += A B` for each item of `batch`. C, of `m` by `n`, overlaps neither operand nor itself."""
    a, b, c = (replace(x, batch_strides=x.batch_strides or [0] * len(batch)) for x in (a, b, c))
    p = Product(a, b, c, m, n, k, int(accumulate))
    if batch and _can_fold_last_axis(p, batch[-1]):
        a, b, c = (replace(x, batch_strides=x.batch_strides[:-1]) for x in _with_folded_rows(p))
        matmul(fn, a, b, c, m * batch[-1], n, k, batch=batch[:-1], accumulate=accumulate)
    elif batch and is_exactly(n, 1) and not is_exactly(m, 1) and is_exactly(a.batch_strides[-1], 0):
        matmul(fn, b.transposed(), a.transposed(), c.transposed(), n, m, k, batch=batch, accumulate=accumulate)
    elif _is_better_transposed(p):
        _multiply(fn, Product(b.transposed(), a.transposed(), c.transposed(), n, m, k, p.accumulate), batch)
    else:
        _multiply(fn, p, batch)


def packing_pays(module: LLModule, element: LLType, m: Index, n: Index) -> bool:
    """Whether a B that many products share is worth packing; the vector kernels read it best as it is."""
    return not is_exactly(m, 1) and (n < module.lanes(element)) is not True


def packed_size(module: LLModule, element: LLType, n: Index, k: Index) -> Index:
    """The elements that `pack` writes."""
    return maximum(n, module.lanes(element)) * k


def pack(fn: LLFunction, b: Matrix, n: Index, k: Index, buffer: LLValue) -> Matrix:
    """Copy one `k` by `n` matrix into the order that is quickest to multiply by. The result serves only as a B."""
    buffer = buffer.cast(b.element.pointer)
    k_block = plan.tiled_depth(k)
    needed = plan.packers(fn.module, b, n)
    packer = _routines(fn, needed, b.element)[plan.position(needed, plan.B_PACKERS)]
    with fn.range(0, k, k_block) as term:
        out = buffer + packed_size(fn.module, b.element, n, term)
        source, depth = b.starting_at(term, 0), minimum(k - term, k_block)
        fn.call(packer, None, *source.arguments, depth, n, out)
    return packed_matrix(buffer, k)


def packed_matrix(buffer: LLValue, k: Index) -> Matrix:
    """What `pack` has written."""
    return Matrix(buffer, PACKED, k)


def _can_fold_last_axis(p: Product, size: Index) -> bool:
    """Whether the items along it share B, and their rows follow on evenly in A and in C."""
    if is_exactly(size, 1):
        return True
    steps = [(x.batch_strides[-1], p.m * x.row_stride) for x in (p.a, p.c)]
    rows_follow = is_exactly(p.m, 1) or all(repr(step) == repr(even) for step, even in steps)
    return is_exactly(p.b.batch_strides[-1], 0) and rows_follow


def _with_folded_rows(p: Product) -> list[Matrix]:
    if not is_exactly(p.m, 1):
        return [p.a, p.b, p.c]
    return [replace(p.a, row_stride=p.a.batch_strides[-1]), p.b, replace(p.c, row_stride=p.c.batch_strides[-1])]


def _is_better_transposed(p: Product) -> bool:
    """The kernels want a vector operand on the left, and C's rows contiguous."""
    if is_exactly(p.b.row_stride, PACKED):
        return False
    if is_exactly(p.n, 1):
        return not is_exactly(p.m, 1) or not is_exactly(p.b.row_stride, 1)
    return not is_exactly(p.m, 1) and is_exactly(p.c.row_stride, 1) and not is_exactly(p.c.column_stride, 1)


def _multiply(fn: LLFunction, p: Product, batch: Sequence[Index]) -> None:
    module, element, items = fn.module, p.a.element, math.prod(batch)
    needed = plan.needs(module, p)
    is_one_block = plan.is_one_block(module, p, items, needed) is True
    kernel, b_packer = plan.position(needed, plan.KERNELS), plan.position(needed, plan.B_PACKERS)
    if is_one_block and isinstance(kernel, int) and is_exactly(b_packer, -1):
        p.run(layout.shared(fn, plan.ROUTINES[kernel], element))
        return
    axes = zip(batch, p.a.batch_strides, p.b.batch_strides, p.c.batch_strides, strict=True)
    numbers = _table(fn, [*p.numbers, len(batch), *(number for axis in axes for number in axis)])
    job = [numbers, *p.pointers, _routines(fn, needed, element)]
    if is_one_block:
        fn.call(
            layout.shared(fn, blocks.one_block, element), None, layout.on_stack(fn, PTR, [*job, 0]), kernel, b_packer
        )
    elif plan.splits_terms(p, items, needed) is True:
        fn.call(layout.shared(fn, blocks.split_terms, element), None, layout.on_stack(fn, PTR, [*job, 0]))
    elif all(isinstance(number, int) for number in [*p.numbers, items]):
        blocked = plan.make_plan(module, p, items, needed)
        context = layout.on_stack(fn, PTR, [*job, _table(fn, blocked)])
        threads.run_tasks(fn, layout.shared(fn, blocks.task, element), context, blocked.tasks)
    else:
        fn.call(layout.shared(fn, blocks.plan_and_run, element), None, layout.on_stack(fn, PTR, [*job, 0]), items)


def _routines(fn: LLFunction, needed: dict[Routine, Flag], element: LLType) -> LLValue:
    """A table of addresses, in which only the routines that may be needed are compiled."""
    wanted = [needed.get(routine, False) is not False for routine in plan.ROUTINES]
    addresses = [
        layout.shared(fn, routine, element) if is_wanted else fn.constant(PTR, 0)
        for routine, is_wanted in zip(plan.ROUTINES, wanted, strict=True)
    ]
    name = f"routines.{element.mangled}.{''.join(str(int(is_wanted)) for is_wanted in wanted)}"
    listed = ", ".join(map(repr, addresses))
    fn.module.definitions[name] = f"@{name} = internal constant [{len(addresses)} x ptr] [{listed}]"
    return fn.symbol(name, PTR.pointer)


def _table(fn: LLFunction, numbers: Sequence[Index]) -> LLValue:
    known = [number for number in numbers if isinstance(number, int)]
    if len(known) < len(numbers):
        return layout.on_stack(fn, I64, numbers)
    name = "numbers." + ".".join(map(str, known))
    fn.module.table(name, I64, known)
    return fn.symbol(name)
