"""A program reads its arguments where they lie, and stores only the elements that the code writes."""

import threading
import tracemalloc

import array_api_strict
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tostatic as ts
from native.against_interpreter import optimized, stages, statements
from tostatic_runtime.backends import interpreter
from tostatic_runtime.backends.cpu.adapters.cpython import layouts
from tostatic_runtime.backends.loops.ir.expressions import Ownership
from tostatic_runtime.backends.loops.ir.statements import Allocate
from tostatic_runtime.ops.primitives.stores import STORES

SHAPE = 6, 20
MASK = np.arange(120).reshape(SHAPE) % 7 == 0
ROWS = np.array([4, 1, 4])
INTRUDER = -99.0

LAYOUTS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "backwards": lambda a: np.array(a[::-1, ::-1])[::-1, ::-1],
    "gaps": lambda a: np.repeat(np.repeat(a, 2, 0), 3, 1)[::2, ::3],
}


def start(dtype=float):
    return np.arange(120).reshape(SHAPE).astype(dtype)


def row(a, i):
    a[i] = 1000


def strided_column(a, i):
    a[::2, i] += 1000


def chained(a, i):
    a[i][3] += 1000
    a[1:][i][::2] = a[0, 5] + 1000


def transposed(a, i):
    a.T[i] *= -2
    a.T[::3].T[i, 1:] -= 1000


def masks(a, i):
    a[MASK] = 1000
    a[i][MASK[1]] = 2000
    a[MASK] += i


def masked_calls(a, i):
    np.copyto(a, 1000, where=MASK)
    np.add(a[i], 1000, out=a[i], where=MASK[0])
    np.putmask(a.T, MASK.T, 3000)
    np.nan_to_num(a, copy=False)


def fancy(a, i):
    a[ROWS] = 1000
    a[:, ROWS + i] += 1000
    a[i, ROWS] = a[i, ROWS[::-1] + 1] + 1000


def unbuffered(a, i):
    np.add.at(a, (ROWS, i), 1000)
    np.maximum.at(a[i], ROWS, 5000)
    np.multiply.at(a[:, 7], ROWS, 3)


def flat(a, i):
    a.flat[i + 30] = 1000
    a.flat[ROWS * 9] = 2000
    np.put(a, ROWS + 50, 3000)
    np.fill_diagonal(a, 4000)


def out_argument(a, i):
    np.multiply(a[i], -3, out=a[i + 1])
    a[:, 2:4].fill(1000)


def branches(a, i):
    if i > 1:
        a[i] = 1000
    elif i < 0:
        a[...] = 0
    if a[i, 0] > 0:
        a[0, i] = a[i].sum()


def loops(a, i):
    for j in range(i + 1):
        for k in range(j, 9 * i):
            if k % 3:
                a[j, k] += a[j, k + 1] + 1000


def stencil(a, i):
    for _ in range(i):
        a[1:-1, 1:-1] = a[1:-1, 1:-1] * 2 + a[1:-1, 1:-1][::-1] + 1000
        a[0, 0] = 1000


def stencil_and_source(a, i):
    for j in range(9):
        if j == i:
            break
        a[j, 0] = 1000
        a[1:-1, 1:] = a[1:-1, :-1] + 1000


def many_sweeps(a, i):
    for _ in range(40):
        for j in range(4):
            a[j, 1:] += i


def loop_of_no_trips(a, i):
    for _ in range(i - 5):
        a += 1


def old_values(a, i):
    kept, doubled, first = a[i].copy(), a[i] * 2, a[i, 0]
    rows = []
    for j in range(i):
        rows.append(a[i].copy())
        a[i] += 1000 + j
    a[i, 1:] = a[i, :-1] + 1
    return kept, doubled, first, np.stack(rows), a[i].sum()


def one_of_two(a, i):
    target = a if i > 1 else np.zeros(SHAPE)
    target[i] = 1000
    target[0, i] += 1000


def diagonals(a, i):
    np.einsum("ii->i", a[:, :6])[i] += 1000
    np.einsum("ii->i", a[:, 6:12])[:i] = 1000
    np.einsum("iji->ji", a[:3, 12:18].reshape(3, 2, 3))[1, i] = 1000
    whole = np.einsum("ii->i", a[3:, 12:15])
    whole += 1000


WRITERS = [
    diagonals,
    *(row, strided_column, chained, transposed, masks, masked_calls, fancy, unbuffered, flat, out_argument),
    *(branches, loops, stencil, stencil_and_source, many_sweeps, loop_of_no_trips, old_values, one_of_two),
]


class Intruder:
    """Does what another thread might: it writes the elements that the code does not."""

    def __init__(self, array, spared):
        self.array, self.spared = array, spared

    def write(self, text):
        self.array[self.spared] = INTRUDER

    def call_kernel(self, node, *args, call=interpreter.call_kernel):
        """In the interpreter it also comes just before each store, and then takes its writes back."""
        if node.op not in STORES:
            return call(node, *args)
        before = self.array[self.spared]
        self.write("")
        results = call(node, *args)
        assert (self.array[self.spared] == INTRUDER).all()
        self.array[self.spared] = before
        return results


def assert_stores_only_its_own(writer, convert, make, monkeypatch):
    def interrupted(a, i):
        found = writer(a, i)
        print(i)
        a[5, 19] = 7
        return found

    expected, array, i = make(), make(), np.int64(2)
    wanted = interrupted(expected, i)
    spared = expected == make()
    expected[spared] = INTRUDER
    static = convert(interrupted, array, i)
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", intruder := Intruder(array, spared))
        patch.setattr(interpreter, "call_kernel", intruder.call_kernel)
        found = static(array, i)
    np.testing.assert_array_equal(array, expected)
    np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize("writer", WRITERS)
def test_only_what_is_written_is_stored(writer, backend, monkeypatch):
    for layout in LAYOUTS.values() if backend == "numpy" else [np.array, LAYOUTS["gaps"]]:
        convert, make = (lambda fn, *_: ts.to_static(fn, backend=backend)), lambda layout=layout: layout(start())
        assert_stores_only_its_own(writer, convert, make, monkeypatch)


def test_writes_through_a_reshape_and_to_halves_of_complex_numbers(backend, monkeypatch):
    def writer(a, i):
        a.reshape(-1)[i::50] += 1000
        a.reshape(12, 10).T[i, 3] = 1000
        a.real[i + 1] = 1000
        a[4].imag[MASK[0]] = 1000
        a[:, 9].imag = 1000

    convert = lambda fn, *_: ts.to_static(fn, backend=backend)  # noqa: E731
    assert_stores_only_its_own(writer, convert, lambda: start(complex), monkeypatch)


@pytest.mark.parametrize("is_inlined", [False, True])
@pytest.mark.parametrize("writer", [chained, masks, loops])
def test_a_loaded_program_stores_only_what_is_written(writer, is_inlined, backend, monkeypatch, tmp_path):
    def saved(fn, *args):
        ts.save(ts.to_static(fn), tmp_path / "f.tsp", input_spec=[ts.InputSpec((None, None), float), args[1]])
        loaded = ts.load(tmp_path / "f.tsp", backend=backend)
        return ts.to_static(lambda a, i: loaded(a, i), backend=backend) if is_inlined else loaded

    assert_stores_only_its_own(writer, saved, lambda: np.asfortranarray(start()), monkeypatch)


@pytest.mark.parametrize("dtype", [np.float16, float, complex])
def test_a_loop_on_a_copy_stores_a_change_of_sign_and_spares_a_nan(dtype, backend, monkeypatch):
    @ts.to_static(backend=backend)
    def negate(a, n):
        for _ in range(n):
            a[1:] = -a[1:]
            print()

    array = np.array([np.nan, 0, 0, 1, 2], dtype)
    monkeypatch.setattr("sys.stdout", Intruder(array, 0))
    negate(array, np.int64(3))
    assert array[0] == INTRUDER and np.signbit(array.real).all()


def test_threads_fill_their_own_columns(backend):
    @ts.to_static(backend=backend)
    def fill(out, first):
        for i in range(first, 80, 4):
            out[:, i] = np.sin(np.arange(50_000.0) + i).sum()

    expected, out = np.zeros((3, 80)), np.zeros((3, 80))
    for first in np.arange(4):
        fill(expected, first)
    workers = [threading.Thread(target=fill, args=(out, first)) for first in np.arange(4)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert expected.all() and np.array_equal(out, expected)


def peak_of(fn, *args):
    fn(*args)
    tracemalloc.start()
    try:
        fn(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_write_to_a_sparse_file_dirties_one_row(backend, tmp_path):
    @ts.to_static(backend=backend)
    def put(table, i, new):
        table[i] += new
        return table[i].sum() + table[i - 1, 0]

    table = np.memmap(tmp_path / "table", float, "w+", shape=(20_000, 500))
    assert peak_of(put, table, np.int64(7), np.ones(500)) < 100_000
    table.flush()
    assert table[7, 3] == 2 and (tmp_path / "table").stat().st_blocks * 512 < table.nbytes / 10


def test_no_part_of_a_program_copies_an_array_that_no_memory_could_hold(backend):
    @ts.to_static(backend=backend)
    def probe(a, b, n):
        total = a.T[3, 2] + ts.host_call(np.median, b[n, :5], returns=ts.InputSpec((), float))
        for i in range(n):
            total += a[i, i] if i % 2 else b[i, :4].sum()
            a, b = b, a
        larger = a[1:] if n > 2 else b.T
        return total + larger[0, 5]

    a, b = (np.broadcast_to(np.arange(10.0**6) + k, (10**7, 10**6)) for k in (0, 1))
    assert probe(a, b, np.int64(4)) == 3 + 3 + (10 + 2 + 10 + 4) + 5


def test_one_element_is_read_by_its_flat_position(backend):
    array = np.broadcast_to(np.arange(10.0**6), (10**7, 10**6)).T
    read = ts.to_static(lambda a, i: (a.flat[i], a.item(-1)), backend=backend)
    assert read(array, np.int64(3 * 10**7 + 1)) == (3, 10**6 - 1)
    with pytest.raises(IndexError):
        read(array, np.int64(10**13))


def test_windows_are_not_copied():
    windows, largest = sliding_window_view(np.sin(np.arange(20_000.0)), 100), ts.to_static(lambda w: w.max(axis=1))
    assert np.array_equal(largest(windows), windows.max(axis=1)) and peak_of(largest, windows) < 10**6


def test_any_number_of_layouts_takes_few_variants(monkeypatch):
    monkeypatch.setattr(layouts, "_COPIED_BYTES", 0)
    monkeypatch.setattr(layouts, "_MOST_VARIANTS", 2)
    compiled, compile = [], layouts.Variants._variant
    monkeypatch.setattr(layouts.Variants, "_variant", lambda *args: compiled.append(compile(*args)) or compiled[-1])

    def fn(a, b):
        return a @ b.T, a[ROWS].sum(axis=1), (a * b).sum(axis=0)  # of one layout, so one program serves

    static, data = ts.to_static(fn), start()
    records = np.zeros(SHAPE, "i1,f8")
    records["f1"] = data
    for a in [*(layout(data) for layout in LAYOUTS.values()), np.broadcast_to(data[1], SHAPE), records["f1"]]:
        for b in (start(), a[...]):
            np.testing.assert_equal(static(a, b), fn(a, b))
    assert len(set(compiled)) == 3


def test_a_field_of_packed_records_is_written_in_place(monkeypatch):
    def make():
        records = np.zeros(SHAPE, "i1,f8")
        records["f1"] = start()
        return records["f1"]

    for writer in (row, loops):
        assert_stores_only_its_own(writer, lambda fn, *_: ts.to_static(fn), make, monkeypatch)


def test_an_error_leaves_no_write_that_the_code_did_not_reach(backend):
    @ts.to_static(backend=backend)
    def fail(a, b, i):
        a[0] = 1
        copy, chosen, doubled = a.copy(), np.where(MASK, 5.0, a), b * 2
        copy[1] = 2
        assert i > 0
        a[...] = chosen
        a[...] = copy
        b[...] = doubled

    a, b = np.zeros(SHAPE), np.ones(3)
    with pytest.raises(AssertionError):
        fail(a, b, np.int64(0))
    assert not a[1:].any() and set(a[0]) in ({0}, {1}) and (b == 1).all()


def test_a_bad_index_raises_numpys_error(backend):
    for writer in (row, chained, fancy):
        with pytest.raises(IndexError, match="out of bounds"):
            ts.to_static(writer, backend=backend)(start(), np.int64(30))


def test_an_argument_that_overlaps_itself_is_refused(backend):
    base = np.zeros(5)
    with pytest.raises(ts.AliasError, match="overlap") as caught:
        ts.to_static(row, backend=backend)(sliding_window_view(base, 2, writeable=True), 1)
    assert caught.value.source.function == "row" and not base.any()


def test_a_later_call_refuses_it_too(backend):
    static = ts.to_static(row, backend=backend)
    static(np.zeros((4, 2)), 1)
    with pytest.raises(ts.AliasError, match="overlap"):
        static(sliding_window_view(np.zeros(5), 2, writeable=True), 1)


def test_of_two_arguments_that_overlap_only_what_is_written_is_stored(backend, monkeypatch):
    def shift(ahead, behind, i):
        ahead[i] = behind[i] + 1000
        behind[i + 1, ::2] += 1000
        print(i)

    expected, array = start().copy(), start().copy()
    shift(expected[1:], expected[:-1], 2)
    intruder = Intruder(array, expected == array)
    expected[intruder.spared] = INTRUDER
    monkeypatch.setattr("sys.stdout", intruder)
    monkeypatch.setattr(interpreter, "call_kernel", intruder.call_kernel)
    ts.to_static(shift, backend=backend)(array[1:], array[:-1], np.int64(2))
    np.testing.assert_array_equal(array, expected)


def test_an_argument_that_overlaps_another_must_itself_be_writable():
    def write_first(a, b):
        a[0] += 1
        return b.sum()

    static, base = ts.to_static(write_first), np.zeros(5)
    assert static(base[1:], base) == 1
    frozen = base[1:]
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        static(frozen, base)
    with pytest.raises(ts.AliasError, match="elements overlap"):
        static(np.ndarray((4, 2), float, base, strides=(8, 8)), base)


def test_a_gradient_sees_the_row_as_it_was(backend):
    @ts.to_static(backend=backend)
    def step(w, memory, i):
        loss = (w * memory[i]).sum()
        memory[i] = 0
        return loss

    w, memory = ts.to_tensor(np.ones(20), stop_gradient=False), start()
    step(w, memory, np.int64(2)).backward()
    assert np.array_equal(w.grad.numpy(), start()[2]) and not memory[2].any()


def test_a_step_scope_keeps_the_rows_that_were_read(backend):
    @ts.to_static(backend=backend)
    def score(w, table, n):
        total = w.sum()
        for i in range(n):
            total = total + (table[i] * w).sum()
        table[0] = w.detach()
        return total + (table[5] * w).sum() if n else total

    w, table = ts.to_tensor(np.ones(500), stop_gradient=False), np.full((2000, 500), 2.0)
    score(w, table, np.int64(3)).backward()
    assert (w.grad.numpy() == 9).all() and (table[0] == 1).all()
    assert peak_of(score, w, table, np.int64(3)) < table.nbytes / 10
    read_only = ts.to_static(lambda w, table, n: sum((table[i] * w).sum() for i in range(n)), backend=backend)
    assert peak_of(read_only, w, table, np.int64(3)) < table.nbytes / 10


def test_a_chosen_view_outlives_a_dense_copy_of_it():
    def fn(a, b, i):
        a, b = a.T, b[:, ::2]
        total = np.partition(a, 1)[0, 0] + np.partition(b, 1)[0, 0]  # NumPy is called back, with copies
        chosen = a[1:] if i else b
        return chosen + np.cumsum(start() + total).sum()

    static = ts.to_static(fn)
    for i in np.arange(2):
        np.testing.assert_array_equal(static(start(), -start(), i), fn(start(), -start(), i))


def test_a_program_on_a_device_stores_only_what_is_written(monkeypatch):
    ones = ts.to_tensor(np.ones(20), device=array_api_strict.Device("device1"))

    def writer(a, i):
        a[i] += (ones * 1000).to("cpu").numpy()

    assert_stores_only_its_own(writer, lambda fn, *_: ts.to_static(fn), start, monkeypatch)


def test_a_tensors_version_moves_even_if_the_call_fails(backend):
    @ts.to_static(backend=backend)
    def fail(x, i):
        x[0, 0] = -1
        x[i] = 0

    w, x = ts.to_tensor(np.ones(SHAPE), stop_gradient=False), ts.to_tensor(start())
    loss = (w * x).sum()
    with pytest.raises(IndexError):
        fail(x, np.int64(9))
    with pytest.raises(ts.GradientError):
        loss.backward()


def test_a_write_under_a_mask_needs_no_positions():
    @ts.to_static
    def halve(a):
        a[a > 5] /= 2

    halve(start())
    (stored,) = [stage for stage in stages(optimized(halve)) if stage.output.ownership is Ownership.DONATED]
    assert stored.is_masked and not statements(optimized(halve), Allocate)


def test_a_tensor_is_written_in_place_and_its_version_moves(backend):
    w, x = ts.to_tensor(np.ones(SHAPE), stop_gradient=False), ts.to_tensor(start())
    view, loss = x[2], (w * x).sum()
    ts.to_static(row, backend=backend)(x, 2)
    assert view[0] == 1000
    with pytest.raises(ts.GradientError):
        loss.backward()


@pytest.mark.parametrize("device", ["cpu", array_api_strict.Device("device1")])
@pytest.mark.parametrize("rows", [slice(None), slice(2), slice(1)])
def test_a_store_of_a_whole_tensor_loses_no_write(device, rows, backend, monkeypatch):
    weight = ts.to_tensor(np.ones(2), stop_gradient=device != "cpu", device=device)
    table = ts.to_tensor(np.zeros((3, 2)), device=device)

    @ts.to_static(backend=backend)
    def fill(part):
        part[0] = weight * 2
        print(end="written")

    class Other:
        def write(self, text):
            table[1] = 3.0

    monkeypatch.setattr("sys.stdout", Other())
    if rows == slice(1):
        fill(table[rows])
    else:
        with pytest.raises(ts.AliasError, match="Another thread"):
            fill(table[rows])
    assert table.numpy()[:, 0].tolist() == [2 * (rows == slice(1)), 3, 0]


def test_a_write_with_a_gradient_does_not_undo_another(backend, monkeypatch):
    weight, table = ts.Parameter(np.ones(2)), ts.to_tensor(np.zeros((2, 2)))

    @ts.to_static(backend=backend)
    def fill(rows):
        print()
        rows[0] = weight * 2

    class Other:
        def write(self, text):
            table[1] = weight * 3

    monkeypatch.setattr("sys.stdout", Other())
    with pytest.raises(ts.AliasError, match="Another thread"):
        fill(table)
    fill(table[:1])
    table.sum().backward()
    assert table.numpy().tolist() == [[2, 2], [3, 3]] and weight.grad.numpy().tolist() == [5, 5]


def marked_and_raised(a, i):
    if a[0, 0] == 0:
        a[i] += 1
        print("failing")
        a[0, 1] = 5
        raise KeyError
    a[0] = 2


def marked_by_a_handler(a, i):
    try:
        assert a[0, 0]
    except AssertionError:
        a[i] += 1
        print("failing")
        a[0, 1] = 5
        raise KeyError from None
    a[0] = 2


@pytest.mark.parametrize("fn", [marked_and_raised, marked_by_a_handler])
def test_a_call_that_fails_stores_only_what_it_wrote(fn, backend, monkeypatch):
    a = np.zeros((3, 2))

    class OtherThread:
        def write(self, text):
            a[2] = 7

    static = ts.to_static(fn, backend=backend)
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr("sys.stdout", OtherThread())
        static(a, np.int64(1))
    assert a.tolist() == [[0, 5], [1, 1], [7, 7]]
