"""Measure tostatic beside whichever peers are installed, and set each figure against its target.

Exits with 1 if a target is missed or two answers disagree.
"""

import argparse
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor
from typing import NamedTuple

from . import contenders, overheads, races, report, resources
from .derivatives import DERIVATIVES
from .loop_nests import LOOP_NESTS
from .measure import Disagreement
from .recursion import RECURSIONS
from .slice_writes import SLICE_WRITES
from .workloads import WORKLOADS


class Suite(NamedTuple):
    cases: Collection[str]
    measure: Callable  # from a case's name and the options to its result
    judge: Callable  # from the results, by name, to their Markdown and their targets
    needs: str = "tostatic"


SUITES = {
    "workloads": Suite(WORKLOADS, races.race_workloads, races.judge_workloads),
    "nests": Suite(LOOP_NESTS, races.race_nests, races.judge_nests),
    "recursion": Suite(RECURSIONS, races.race_nests, races.judge_recursion),
    "derivatives": Suite(DERIVATIVES, races.race_derivatives, races.judge_derivatives, needs="JAX"),
    "gradients": Suite(SLICE_WRITES, overheads.time_gradient, overheads.judge_gradients),
    "tensors": Suite(overheads.DIFFERENTIATED, overheads.time_tensors, overheads.judge_tensors),
    "batch": Suite(overheads.BATCH_AXES, overheads.time_batch, overheads.judge_batches),
    "eager": Suite(overheads.DIFFERENTIATED, overheads.time_eager, overheads.judge_eager, needs="autograd"),
    "cache": Suite(("tiny", "dtw", "lstm", "transformer"), resources.time_cache, resources.judge_cache),
    "import": Suite(("tostatic",), resources.time_import, resources.judge_imports),
    "memory": Suite(("lstm", "transformer"), resources.weigh, resources.judge_memory, needs="torch"),
    "growth": Suite(resources.GROWING, resources.grow, resources.judge_growth),
}


def _selection(text):
    name, _, listed = text.partition(":")
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"the suites are {', '.join(SUITES)}")
    cases = listed.split(",") if listed else SUITES[name].cases
    if not set(cases) <= set(SUITES[name].cases):
        raise argparse.ArgumentTypeError(f"the cases of {name} are {', '.join(SUITES[name].cases)}")
    return name, cases


def _parse_options():
    peers = contenders.installed()[1:]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", type=_selection, metavar="suite[:case,...]", help=", ".join(SUITES))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="by default, all that are installed")
    parser.add_argument("--extra", type=int, default=0, help="add this to each size, to try other shapes")
    parser.add_argument("--rounds", type=int, default=1, help="race this often, and keep each contender's best")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables and the chart under docs/")
    options = parser.parse_args()
    if options.extra < 0 or options.rounds < 1:
        parser.error("--extra is 0 or more, and --rounds 1 or more")
    if options.publish and (options.extra or any(cases != SUITES[name].cases for name, cases in options.suites)):
        parser.error("--publish takes whole suites at their usual sizes")
    options.contenders = ["tostatic", *dict.fromkeys(options.peers)]
    return options


def _run(name, cases, options):
    """Print a suite's tables, and give its targets."""
    suite, results = SUITES[name], {}
    print(f"## {name}", flush=True)
    if suite.needs not in options.contenders:
        print(f"\nSkipped: it needs {suite.needs}.\n")
        return []
    for case in cases:
        print(case, end=" ", file=sys.stderr, flush=True)
        results[case] = suite.measure(case, options)
    print(file=sys.stderr)
    tables, targets = suite.judge(results)
    print(f"\n{tables}\n", flush=True)
    if options.publish:
        report.publish({name: tables}, targets)
    if options.publish and name == "workloads" and targets:
        from . import chart

        chart.draw(results, report.DOCS / "speed.png")
    return targets


def main():
    options, start = _parse_options(), time.perf_counter()
    selected = options.suites or [(name, suite.cases) for name, suite in SUITES.items()]
    targets, faults = [], []
    for name, cases in selected:
        try:
            targets += _run(name, cases, options)
        except (Disagreement, BrokenExecutor) as error:  # The second is a crash, or a process past its time limit.
            faults.append(f"No figures for {name}: {error}")
    machine = report.describe_machine(dict.fromkeys(["llvmlite", *map(contenders.package_of, options.contenders)]))
    if options.publish:
        report.publish({"machine": machine})
    print(report.table([target.row for target in targets]) if targets else "", *faults, machine, sep="\n\n")
    print(f"It took {time.perf_counter() - start:.0f} s.")
    return bool(faults) or not all(target.is_met for target in targets)


if __name__ == "__main__":
    sys.exit(main())
