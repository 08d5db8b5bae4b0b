from collections import Counter

import pytest

from saving.fuzz import attempt


@pytest.mark.parametrize(("backend", "seeds"), [("numpy", range(120)), ("native", range(120, 140))])
def test_a_mutant_is_refused_or_is_a_program(backend, seeds, path):
    tally = Counter(attempt(seed, path, backend) for seed in seeds)
    assert tally["refused"] and tally["ran"]
