"""Every sample as a row function: its batched form against the loop over its rows."""

import numpy as np
import pytest

from ops.harness import arguments, assert_same, function, outcome, parse, traced
from ops.registry import registered_ops
from ops.samples import SAMPLES
from ops.worlds import FLOATS
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.ir import WHILE, Block, Program, Value, describe, loop_block, sizes, verify
from tostatic_runtime.ops.primitives.conversion import cast
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic
from tostatic_runtime.transforms.batch.mapping import batch_rows
from tostatic_runtime.transforms.batch.row_loop import stack_rows, stacked_type
from tostatic_runtime.transforms.batch.rules import rule_for

# With a batched operand these run in a loop over the rows.
WITHOUT_RULE = {
    *("nonzero", "iota", "subslice", "redraw"),  # their sizes may differ from row to row
    *("round_decimal", "convolve", "eigh_pencil", "is_sorted", "merged_momentum", "implicit", "over_budget"),
}
# And these may: if it is the matrix or the edges that are batched, or the function is no ufunc.
WITH_PARTIAL_RULE = {"generic", "solve_triangular", "solve_banded", "searchsorted"}
ACTIVE = np.array([False, True, False, True])


def test_which_ops_have_no_rule():
    ops = [op for op in registered_ops().values() if op.schema and not (op.effect or op.regions)]
    take_no_numbers = {"const", "safepoint", "list_new", "no_error", "error_matches", "output_check", "gradient_budget"}
    assert {op.name for op in ops if not rule_for(op)} == WITHOUT_RULE | take_no_numbers


def rows_like(x, is_masked):
    """Four rows. Under a mask, the inactive ones are out of every range."""
    x = np.asarray(x)
    other = x * 0.9 if x.dtype.kind in "fc" else np.flip(x) if x.ndim else x - 1
    junk = np.full_like(x, {"f": np.nan, "c": np.nan, "b": True}.get(x.dtype.kind, -(2**62)))
    return np.stack([junk, x, x * 0 if x.dtype != bool else x, other] if is_masked else [x, other, other, x])


def mapped_program(row, mapped, stack, *, is_masked, run_time_sizes):
    """`stack` is given the row function of the program `row`. The last input says which rows are active."""
    count = sizes.fresh() if run_time_sizes else len(ACTIVE)
    types = [stacked_type(x.type, count) if on else x.type for x, on in zip(row.inputs, mapped, strict=True)]
    staging = Staging(Block([*map(Value, types), Value(describe(ACTIVE).but(shape=(count,)))]))
    *inputs, active = map(Symbolic, staging.block.args)
    with staging.active():
        with staging.inside(loop_block([])) as body:
            i, staging.checked = Symbolic(body.args[0]), False
            given = zip(inputs, row.inputs, mapped, strict=True)
            own = [(cast(x[i], dtype=x.dtype, kind=like.type.kind) if on else x).value for x, like, on in given]
            test, staging.checked = active[i].value, True

            def zeros():
                return [staging.placeholder(value.type) for value in row.outputs]

            def run():
                return staging.replay(row.body, own)

            body.yields = staging.branch(test, run, zeros) if is_masked else run()
        staging.block.yields = stack(staging, body, staging.lift(active.shape[0]))
    verify(program := Program("mapped", staging.block))
    return program


def batched(staging, body, count):
    if (block := batch_rows(body, count, None)) is None:
        return stack_rows(staging, body, count)
    staging.block.nodes += block.nodes
    return block.yields


def check(sample, names, *, is_masked=False, run_time_sizes=False):
    """Gives the sample's nodes, and whether its batched form has a loop."""
    args, mapped = arguments(sample, "float64"), [name in names for name in parse(sample.code)[0]]
    try:
        row = traced(function(sample, on_ops=True), args, run_time_sizes)
    except Exception:
        assert "raises" in sample.marks
        return [], False
    args = [rows_like(x, is_masked) if on else x for x, on in zip(args, mapped, strict=True)]
    options = {"is_masked": is_masked, "run_time_sizes": run_time_sizes}
    loop, batch = (mapped_program(row, mapped, stack, **options) for stack in (stack_rows, batched))
    expected, found = (outcome(interpret(program), *args, ACTIVE) for program in (loop, batch))
    assert_same(found, expected)
    assert not isinstance(expected, Exception) or str(found) == str(expected)
    has_loop = any(node.op is WHILE for node in batch.body.nodes)
    return row.body.nodes, has_loop


def needs_a_loop(node):
    has_own_size = not all(sizes.is_static(value.type.shape) for value in node.outputs)
    return has_own_size or node.op.effect or node.op.name in WITHOUT_RULE | WITH_PARTIAL_RULE


@pytest.mark.parametrize("sample", [s for s in SAMPLES if "views" not in s.marks], ids=lambda sample: sample.code)
def test_against_the_loop(sample):
    names = parse(sample.code)[0]
    nodes, has_loop = check(sample, FLOATS)
    assert not has_loop or any(map(needs_a_loop, nodes))
    if len(names) > 1:  # some operands are uniform
        check(sample, names[len(sample.code) % 2 :: 2], run_time_sizes="fixed" not in sample.marks)
    if any(node.errors for node in nodes):
        check(sample, names, is_masked=True)
