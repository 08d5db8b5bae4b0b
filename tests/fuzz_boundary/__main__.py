"""Holds a converted world against an eager one, while what their functions read and return is changed.

    PYTHONPATH=tests python -m fuzz_boundary COUNT [--seed SEED] [--topics NAME ...]

Each fault is shrunk, and printed as the steps that lead to it.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from collections import Counter

from fuzz_boundary.machine import runs, shrunk
from fuzz_boundary.topics import TOPICS

_SETUPS = {topic.setup.strip(): f"# the setup of `{name}`" for name, topic in TOPICS.items()}


def main():
    parser = argparse.ArgumentParser(
        "fuzz_boundary", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("count", type=int, help="how many distinct runs to make")
    parser.add_argument("--seed", type=int, default=1, help="the tests use 0")
    parser.add_argument(
        "--topics", nargs="+", choices=TOPICS, default=list(TOPICS), metavar="NAME", help=", ".join(TOPICS)
    )
    parser.add_argument("--show", type=int, default=20, help="how many faults to shrink and print; default: 20")
    options, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as cache, contextlib.suppress(KeyboardInterrupt):
        os.environ["TOSTATIC_CACHE_DIR"] = cache
        for pair in itertools.islice(runs(options.seed, options.topics), options.count):
            counts.update(pair.counts, runs=1, native=pair.backend == "native", wrong=pair.fault is not None)
            if pair.fault:
                counts[f"wrong: {pair.fault.kind}"] += 1
                if counts["wrong"] <= options.show:
                    _show(counts["runs"], shrunk(pair))
    print(", ".join(f"{name} {counts[name]}" for name in ("runs", "native", "calls", "refused", "wrong")))
    for name in sorted(name for name in counts if " " in name):
        print(f"{counts[name]:8} {name}")
    return counts["wrong"] > 0


def _show(number, pair):
    steps = [_SETUPS.get(step, step) for step in pair.script]
    detail = [f"# {line}" for line in pair.fault.detail.splitlines()]
    print(f"# Run {number}, backend={pair.backend!r}", *steps, *detail, "", sep="\n", flush=True)


if __name__ == "__main__":
    sys.exit(main())
