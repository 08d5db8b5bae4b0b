"""The table of samples leaves out no op and no composition, and the manual's table follows from it."""

from numpy_versions import needs_numpy
from ops import support_table
from ops.harness import arguments, function, outcome, tensors, traced
from ops.registry import registered_ops
from ops.samples import SAMPLES
from ops.test_gradients import ON_TENSORS, check_gradients
from tostatic_runtime import ops
from tostatic_runtime.ir import Op
from tostatic_runtime.ops import primitives
from tostatic_runtime.ops.operands.dispatch import COMPOSITIONS

pytestmark = needs_numpy("2.4", "some samples are left out")

# No line of NumPy reaches these, so each has tests of its own, in the folder that is named.
WITHOUT_SAMPLE = {
    "ir/test_exits.py": "error_matches no_error on_error reraise safepoint try",
    "capture": """const if while draw new_generator print host hook cusp overwrite sum_to track
        list_concatenate list_drop list_get list_has list_length list_new list_put list_sizes list_stack""",
    "ops/test_messages.py": "output_check",
    "ops/test_slices.py": "subslice",
    "transforms/test_implicit.py": "implicit",
    "transforms/test_checkpointing.py": "gradient_budget over_budget redraw",
    "devices": "transfer",
    "distributed": "all_gather all_reduce average_gradients barrier broadcast_from get_rank others_average",
    "nn": "custom merged_momentum",
}


def test_every_op_and_composition_has_a_sample(monkeypatch):
    ops.has_composition(print)  # a miss registers SciPy's
    unused_ops = set(registered_ops())
    unused = {composition: fn for fn, composition in COMPOSITIONS.items() if fn not in primitives.elementwise.UFUNCS}

    def noting(run, note):
        return lambda *args, **kwargs: (note(*args), run(*args, **kwargs))[1]

    monkeypatch.setattr(Op, "__call__", noting(Op.__call__, lambda op, *_: unused_ops.discard(op.name)))
    for composition in unused:
        monkeypatch.setattr(composition, "run", noting(composition.run, lambda *_, c=composition: unused.pop(c, None)))
    for sample in SAMPLES:
        outcome(traced, function(sample, on_ops=True), arguments(sample, "float64"), False)
        outcome(function(sample, on_ops=True), *tensors(arguments(sample, "float64")))
    for sample in ON_TENSORS:
        check_gradients(sample, function(sample, on_ops=True), second_order=False)
    assert unused_ops == set(" ".join(WITHOUT_SAMPLE.values()).split())
    assert list(unused.values()) == []


def test_the_manual_is_current():
    assert support_table.PAGE.read_text() == support_table.page(), support_table.__doc__
