"""The table of samples leaves out no op and no composition, and the manual's table follows from it."""

from numpy_versions import needs_numpy
from ops import support_table
from ops.harness import arguments, function, outcome, tensors, traced
from ops.samples import SAMPLES
from ops.test_gradients import ON_TENSORS, check_gradients
from tostatic_runtime import ops
from tostatic_runtime.ir import Op
from tostatic_runtime.ops import primitives
from tostatic_runtime.ops.operands.dispatch import COMPOSITIONS

pytestmark = needs_numpy("2.4", "some samples are left out")

FAMILIES = ["conversion", "generic", "indexing", "linalg", "reductions", "shapes", "signals", "sorting", "special"]
# These have no NumPy spelling. The tests of capture and of gradients through programs reach them.
WITHOUT_SPELLING = {"overwrite", "sum_to", "track", "transfer", "with_part"}


def test_every_op_and_composition_has_a_sample(monkeypatch):
    ops.has_composition(print)  # a miss registers SciPy's
    defined = [x for family in FAMILIES for x in vars(getattr(primitives, family)).values() if isinstance(x, Op)]
    unused_ops = {
        op.name for op in [*defined, *primitives.elementwise.UFUNCS.values(), *primitives.special.SCIPY_NAMES.values()]
    } - WITHOUT_SPELLING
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
    assert (sorted(unused_ops), list(unused.values())) == ([], [])


def test_the_manual_is_current():
    assert support_table.PAGE.read_text() == support_table.page(), support_table.__doc__
