"""Forward mode on every sample, against finite differences."""

import numpy as np
import pytest

from ops.harness import arguments, function, outcome, parse, traced
from ops.test_gradients import DIFFERENTIABLE, ON_TENSORS, takes_complex_numbers
from ops.worlds import FLOATS
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.ir import Value, conform, describe, verify
from tostatic_runtime.transforms.jvp.forward import Tangent, jvp

STEP = 1e-6
TRACED = [sample for sample in DIFFERENTIABLE if not {"views", "fixed"} & sample.marks]


def with_tangents(program, varied):
    """It takes a tangent and a mask for each varied input, and gives the tangents of the float results."""
    body, inputs = program.body, [program.inputs[k] for k in varied]
    types = [x.type if x.type.shape else describe(np.zeros((), x.type.dtype)[()]) for x in inputs]
    seeds = {
        x: Tangent(Value(type), Value(type.but(dtype=np.dtype(bool)))) for x, type in zip(inputs, types, strict=True)
    }
    body.args += [part for seed in seeds.values() for part in seed]
    body.yields = jvp(body, seeds, [y for y in body.yields if y.type.dtype.kind in "fc"])
    verify(program)
    return interpret(program)


def check_tangents(sample, world):
    args, rng = arguments(sample, world), np.random.default_rng(3)
    varied = [k for k, name in enumerate(parse(sample.code)[0]) if name in FLOATS]
    masks = {k: np.asarray(rng.random(np.shape(args[k])) < 0.7)[()] for k in varied}
    turned = {k: 1 + 1j * rng.normal(size=np.shape(args[k])) if np.iscomplexobj(args[k]) else 1 for k in varied}
    tangents = {k: np.asarray(rng.normal(size=np.shape(args[k])) * masks[k] * turned[k])[()] for k in varied}

    def floats_at(step):
        moved = arguments(sample, world)
        for k in varied:
            moved[k] = conform(moved[k] + step * tangents[k], describe(moved[k]).kind)
        return [y for y in outcome(function(sample), *moved) if y is not None and np.result_type(y).kind in "fc"]

    program = traced(function(sample, on_ops=True), args, run_time_sizes=world == "float64")
    found = with_tangents(program, varied)(*args, *(part[k] for k in varied for part in (tangents, masks)))
    for tangent, up, down in zip(found, floats_at(STEP), floats_at(-STEP), strict=True):
        assert np.shape(tangent) == np.shape(up)
        if np.finfo(tangent.dtype).bits == 64:
            is_finite = np.isfinite(up)
            expected = (np.where(is_finite, up, 0) - np.where(is_finite, down, 0)) / (2 * STEP)
            np.testing.assert_allclose(np.where(is_finite, tangent, 0), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("sample", TRACED, ids=lambda sample: sample.code)
def test_tangents(sample):
    check_tangents(sample, "float64")
    if sample in ON_TENSORS and takes_complex_numbers(sample):
        check_tangents(sample, "complex128")
