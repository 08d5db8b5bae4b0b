"""Every sample through `to_static`, on both back ends: results, writes to arguments, views and gradients."""

import numpy as np
import pytest

import tostatic as ts
from ops.harness import LIBRARIES, arguments, assert_same, function, outcome, parse
from ops.samples import SAMPLES
from ops.test_gradients import DIFFERENTIABLE, check_gradients
from ops.test_table import sharing, worlds


@pytest.fixture
def converted(tmp_path):
    def convert(sample, **options):
        path, scope = tmp_path / "sample.py", dict(LIBRARIES)
        path.write_text(parse(sample.code)[1])
        exec(compile(path.read_text(), str(path), "exec"), scope)
        return ts.to_static(scope["sample"], **options)

    return convert


def run_time_sizes(sample):
    """Specs that leave every size open, if the sample allows that."""
    if "fixed" not in sample.marks:
        args = arguments(sample, "float64")
        return [ts.InputSpec([None] * x.ndim, x.dtype) if isinstance(x, np.ndarray) else None for x in args]
    return None


def check_values(run, sample, world):
    originals, args = arguments(sample, world), arguments(sample, world)
    expected, found = outcome(function(sample), *originals), outcome(run, *args)
    assert_same(found, expected, world)
    if not isinstance(expected, Exception):
        assert_same(args, originals, world)
        assert sharing(found, args) == sharing(expected, originals)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.code)
def test_interpreted(sample, converted):
    check_values(converted(sample, backend="numpy"), sample, "float64")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.code)
def test_native(sample, converted):
    """These worlds differ in sizes and values alone, and so share one compilation."""
    run = converted(sample, input_spec=run_time_sizes(sample))
    for world in worlds(sample):
        if world in ("float64", "edges") or (world in ("empty", "unit") and "fixed" not in sample.marks):
            check_values(run, sample, world)


@pytest.mark.parametrize("sample", DIFFERENTIABLE, ids=lambda sample: sample.code)
def test_gradients(sample, converted):
    check_gradients(sample, converted(sample, backend="numpy", input_spec=run_time_sizes(sample)), second_order=False)
