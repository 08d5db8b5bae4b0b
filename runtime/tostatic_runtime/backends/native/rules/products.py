"""Matrix products."""

from __future__ import annotations

from ....ir import Node, sizes
from .. import arithmetic, runtime
from ..arithmetic import Operation
from ..arrays import Array, applied
from ..elements import Complex, part_type
from ..extents import guess
from ..frame import Frame, Held, where
from ..matmul import Matrix, matmul, pack, packed_size, packing_pays
from ..schedule import Call
from .broadcasting import broadcast, check, common_shape
from .reductions import binary, reduced
from .registry import rule

_SMALLEST_PRODUCT = 128  # in multiplications: below this, calling a kernel costs more than the work
_LARGEST_PACKED = 2**20  # in elements
_GRAM_BAND, _MOST_GRAM_BANDS, _SMALLEST_GRAM = 48, 8, 2**23
_TIMES_I = Operation("times_i", lambda z: Complex(-z.imag, z.real), 1)


class Product(Call):
    """`result = a @ b`, or `result += a @ b`."""

    def __init__(self, frame: Frame, a: Array, b: Array, result: Array, *, accumulate: bool = False) -> None:
        super().__init__([a.buffer, b.buffer, *[result.buffer] * accumulate], result.buffer)
        self.frame, self.a, self.b, self.result, self.accumulate = frame, a, b, result, accumulate

    def emit(self) -> None:
        frame, index = self.frame, self.frame.extents.index
        *batch, m, n, k = map(index, (*self.result.shape, self.a.shape[-1]))
        a, b, c = (_matrix(frame, array) for array in (self.a, self.b, self.result))
        runtime.spend(frame.heap, index(self.result.size + self.a.size + self.b.size))
        b, parts = frame.unit.packed.get((self.b.shape, self.b.view), b), _parts(self.result)
        matmul(frame.fn, a, b, c, m, n * parts, k * parts, batch=batch, accumulate=self.accumulate)


def _matrix(frame: Frame, array: Array) -> Matrix:
    """Complex numbers must lie densely along their rows, and count as twice as many real ones."""
    parts = _parts(array)
    *batch, row, column = (frame.extents.index(stride * parts) for stride in array.view.strides)
    return Matrix(frame.address(array.view), row, column if parts == 1 else 1, tuple(batch))


def _parts(array: Array) -> int:
    return 2 if array.dtype.kind == "c" else 1


def _with_rotated_rows(frame: Frame, b: Array) -> Array:
    """After each row, `1j` times that row. Read as real numbers, `a` times this is the complex product."""
    *batch, k, n = b.shape
    result = frame.new_buffer(b.dtype, (*batch, 2 * k, n)).whole()
    for first, rows in enumerate([b, applied(_TIMES_I, b.dtype, b)]):
        every_other = result.viewed(b.shape, lambda s, first=first: (first * s[-2], (*s[:-2], 2 * s[-2], s[-1])))  # type: ignore[misc]
        frame.write(every_other, rows, "a complex product is made as a real one", family=frame.node)
    return result


@rule("matmul", when=lambda node: arithmetic.operation("multiply", [node.output.type.dtype] * 2))
def _matmul(frame: Frame, node: Node) -> Held:
    (*a_batch, m, k), (*b_batch, other_k, n) = (frame.array(value).shape for value in node.inputs)
    check(frame, frame.extents.equal(k, other_k))
    batch, dtype = common_shape(frame, [tuple(a_batch), tuple(b_batch)]), node.output.type.dtype
    # A product with a vector is bound by memory, and gains more from fusion than from a kernel.
    # A stack of vectors that share one matrix is no such product.
    rows = m * (sizes.product(batch[-1:]) if m == 1 and b_batch[-1:] in ([], [1]) else 1)
    columns = n * (sizes.product(batch[-1:]) if n == 1 and a_batch[-1:] in ([], [1]) and dtype.kind == "f" else 1)
    is_loop = dtype.kind not in "fc" or 1 in (rows, columns, k) or guess(m * n * k) < _SMALLEST_PRODUCT
    is_complex = dtype.kind == "c" and not is_loop
    for value, repeats in zip(node.inputs, (n, m), strict=True):
        if repeats != 1 or not is_loop:
            frame.stored(value, "matmul reads each element many times", dense=is_complex)
    a, b = (frame.array(value) for value in node.inputs)
    b = _with_rotated_rows(frame, b) if is_complex else b
    a, b = broadcast(frame, a, (*batch, m, k)), broadcast(frame, b, (*batch, *b.shape[-2:]))
    if is_loop:
        rank, shape = len(batch), (*batch, m, k, n)
        factors = a.picked(shape, [*range(rank + 2), None]), b.picked(shape, [*range(rank), None, rank, rank + 1])
        return reduced(frame, applied(binary("multiply", dtype), dtype, *factors), [rank + 1], "add")
    result = frame.new_buffer(dtype, (*batch, m, n)).whole()
    if _is_large_gram(a, b):
        _multiply_by_symmetry(frame, a, b, result)
    else:
        frame.enqueue(Product(frame, a, b, result))
    frame.unit.notes.append(f"kernel: {where(node)}")
    return result


def _is_large_gram(a: Array, b: Array) -> bool:
    """Whether `b` is the transpose of `a`, and working out half of the product pays for copying the rest."""
    *batch, m, k = a.shape
    is_large = not batch and isinstance(m, int) and min(m, guess(k)) >= 2 * _GRAM_BAND
    is_large = is_large and guess(m * m * k) >= _SMALLEST_GRAM
    return is_large and b.shape == (k, m) and b.transposed((1, 0)).view == a.view


def _multiply_by_symmetry(frame: Frame, a: Array, b: Array, result: Array) -> None:
    """Each band of columns from the diagonal down, and then its mirror image."""
    m = guess(a.shape[0])
    band = _GRAM_BAND * -(-m // (_GRAM_BAND * _MOST_GRAM_BANDS))
    for start in range(0, m, band):
        width = min(band, m - start)
        below = result.sliced(0, start, m - start).sliced(1, start, width)
        frame.enqueue(Product(frame, a.sliced(0, start, m - start), b.sliced(1, start, width), below))
        mirrored = below.sliced(0, width, m - start - width).transposed((1, 0))
        beside = result.sliced(0, start, width).sliced(1, start + width, m - start - width)
        frame.write(beside, mirrored, "the product is symmetric")


def accumulated(frame: Frame, node: Node) -> Array | None:
    """The result of an `add`, if it can be had by making a waiting product add to the other operand in place."""
    if node.inputs[0] is node.inputs[1] or not all(map(frame.is_spare, node.inputs)):
        return None
    for total, term in (map(frame.array, node.inputs), map(frame.array, node.inputs[::-1])):
        product = frame.movable_writer(term.buffer) if total.shape == term.shape else None
        if isinstance(product, Product) and product.result.view == term.view and total.buffer not in product.inputs:
            frame.withdraw(product)
            frame.enqueue(Product(frame, product.a, product.b, total, accumulate=True))
            return total
    return None


def pack_for_loop(frame: Frame, node: Node) -> None:
    """Before a loop, lay out once each transposed matrix from outside that it multiplies by."""
    fn = frame.fn
    for product in (inner for inner in node.walk() if inner.op.name == "matmul"):
        view, type = product.inputs[1].producer, product.output.type
        b = frame.values.get(view.inputs[0] if view and view.op.name == "transpose" else product.inputs[1])
        if not (isinstance(b, Array) and b.is_stored and len(b.shape) == type.ndim == 2 and type.dtype.char in "fd"):
            continue
        b = b.transposed(view.attrs["axes"]) if view and view.op.name == "transpose" else b
        (k, n), element = b.shape, part_type(type.dtype)
        is_fixed = isinstance(k, int) and isinstance(n, int) and k > 1 and k * n <= _LARGEST_PACKED
        pays = is_fixed and b.view.strides[1] != 1 and packing_pays(fn.module, element, guess(type.shape[0]), guess(n))
        if pays and (b.shape, b.view) not in frame.unit.packed:
            frame.wait_for(b.buffers)
            size = packed_size(fn.module, element, guess(n), guess(k))
            data = frame.address(frame.allocate(frame.new_buffer(type.dtype, (frame.extents.name(size),))).whole().view)
            frame.unit.packed[b.shape, b.view] = pack(fn, _matrix(frame, b), guess(n), guess(k), data)
