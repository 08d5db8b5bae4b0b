"""Runs many distinct cases, counts their verdicts, and shrinks the faults."""

import re
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings

from fuzz.shrinking import shrink
from fuzz.strategy import cases

_BATCH = 200  # Hypothesis remembers all that it has drawn, so each batch starts afresh


def distinct_cases(first_seed):
    """Without end, and no source twice."""
    seen = set()
    for batch in range(2**32):
        for case in _batch(f"{first_seed}/{batch}"):
            if case.source not in seen:
                seen.add(case.source)
                yield case


def _batch(name):
    drawn = []

    @seed(name)
    @settings(
        max_examples=_BATCH, phases=[Phase.generate], database=None, deadline=None, suppress_health_check=HealthCheck
    )
    @given(cases())
    def collect(case):
        drawn.append(case)

    collect()
    return drawn


def shrunk(case, verdict, judge):
    """The smallest case found that fails in the same way, with its verdict."""

    def still_fails(smaller):
        found = judge(smaller, (verdict.route,))
        return (found.status, found.kind) == (verdict.status, verdict.kind)

    small = shrink(case, still_fails)
    return small, judge(small, (verdict.route,))


class Tally:
    def __init__(self):
        self.statuses = Counter(dict.fromkeys(["agreed", "refused", "wrong", "crashed"], 0))
        self.counts, self.refusals = Counter(), Counter()

    def add(self, verdict):
        self.statuses[verdict.status] += 1
        self.counts += verdict.counts
        if verdict.status == "refused":
            self.refusals[f"({verdict.route}) {re.sub(r'`.*?`|[0-9]+', '_', verdict.kind):.110}"] += 1

    def headline(self):
        counts = {"programs": self.statuses.total(), **self.statuses, "gradients": self.counts["gradients checked"]}
        return ", ".join(f"{name} {count}" for name, count in counts.items())

    def __str__(self):
        rows = [*sorted(self.counts.items()), *((f"refused {why}", n) for why, n in self.refusals.most_common(20))]
        return "\n".join([self.headline(), *(f"{count:8} {name}" for name, count in rows)])
