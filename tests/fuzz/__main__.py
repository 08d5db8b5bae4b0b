"""Holds random functions in plain NumPy against their converted selves.

    PYTHONPATH=tests python -m fuzz COUNT [--seed SEED] [--out FOLDER]

Each fault is shrunk and written to the folder. Once it is mended, move its file to tests/fuzz/found.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from pathlib import Path

from fuzz.campaign import Tally, distinct_cases, shrunk
from fuzz.verdict import EXTRA_ROUTES, ROUTES
from fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser("fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, help="how many distinct programs to run")
    parser.add_argument("--seed", type=int, default=1, help="the tests use 0 and -1")
    parser.add_argument("--out", type=Path, default=Path("faults"), help="the folder for faulty cases")
    routes = ROUTES + EXTRA_ROUTES
    parser.add_argument("--routes", nargs="+", choices=routes, default=ROUTES, help="what to hold NumPy against")
    parser.add_argument("--refusals", action="store_true", help="write the cases that are refused, too")
    parser.add_argument("--no-shrink", action="store_true", help="write faulty cases as they were found")
    options, tally = parser.parse_args(), Tally()
    with tempfile.TemporaryDirectory() as cache, contextlib.closing(Worker()) as worker:
        os.environ["TOSTATIC_CACHE_DIR"] = cache
        with contextlib.suppress(KeyboardInterrupt):
            _run(options, worker, tally)
    print(tally)
    return bool(tally.statuses["wrong"] or tally.statuses["crashed"])


def _run(options, worker, tally):
    for number, case in enumerate(itertools.islice(distinct_cases(options.seed), options.count), 1):
        tally.add(verdict := worker.judge(case, options.routes))
        if verdict.is_fault or (options.refusals and verdict.status == "refused"):
            options.out.mkdir(parents=True, exist_ok=True)
            (path := options.out / f"{options.seed}_{number}.toml").write_text(str(case))  # Shrinking may take long.
            if not options.no_shrink:
                case, verdict = shrunk(case, verdict, worker.judge)
                path.write_text(str(case))
            print(f"{path}: {verdict}\n{case.source}", flush=True)
        if number % 100 == 0:
            print(tally.headline(), flush=True)


if __name__ == "__main__":
    sys.exit(main())
