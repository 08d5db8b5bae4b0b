"""Every sample of every op through a file, with its sizes left open where it allows that."""

import numpy as np
import pytest

import tostatic as ts
from ops.harness import arguments, outcome
from ops.samples import SAMPLES
from ops.test_converted import check_values, converted, run_time_sizes  # noqa: F401


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.code)
def test_sample(sample, converted, reloaded):  # noqa: F811
    static = converted(sample, backend="numpy", input_spec=run_time_sizes(sample))
    with np.errstate(all="ignore"):
        outcome(static, *arguments(sample, "float64"))
    if static.programs:
        check_values(reloaded(static), sample, "float64")
    else:
        with pytest.raises(ValueError, match="not known"):
            ts.save(static, "unused.tsp")
