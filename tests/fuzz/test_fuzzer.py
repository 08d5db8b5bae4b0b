"""A seeded run of the fuzzer, the faults that it has found before, and proof that it can find one."""

import contextlib
import dataclasses
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fuzz.campaign import distinct_cases, shrunk
from fuzz.case import Case
from fuzz.trial import judge
from fuzz.verdict import EXTRA_ROUTES
from fuzz.worker import Worker
from tostatic_runtime.ops.primitives.indexing import ALL, REVERSED, index, update
from tostatic_runtime.passes.rewrites import REWRITES

HERE = Path(__file__).parent
CALL = "x = data(1, (5,), 'float64', 'smooth')"


def seeded_run(count, seed, out, *options):
    """How many programs agreed, and all that it printed."""
    command = [sys.executable, "-m", "fuzz", str(count), f"--seed={seed}", f"--out={out}", "--no-shrink", *options]
    run = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(re.search(rf"programs {count}, agreed (\d+)", run.stdout)[1]), run.stdout


def test_a_seeded_run_finds_no_fault(tmp_path):
    agreed, printed = seeded_run(100, 0, tmp_path)
    assert agreed > 87 and int(re.search(r"(\d+) gradients checked", printed)[1]) > 20


def test_nor_does_one_under_the_transforms(tmp_path):
    agreed, printed = seeded_run(15, -1, tmp_path, "--routes", *EXTRA_ROUTES)
    assert agreed > 11 and all(f"programs checked: {route}" in printed for route in ("vmap", "forward", "gradient"))


@pytest.mark.parametrize("path", sorted(HERE.glob("found/*.toml")), ids=lambda path: path.stem)
def test_a_fault_that_was_found_stays_mended(path):
    verdict = judge(Case.read(path))
    assert verdict.status == "agreed", verdict
    assert not verdict.counts["calls that differ as the manual allows"]


@pytest.fixture(scope="module")
def cases():
    return list(itertools.islice(distinct_cases(0), 150))


def first_fault(cases, route):
    verdicts = ((case, judge(case, (route,))) for case in cases)
    return next((case, verdict) for case, verdict in verdicts if verdict.is_fault)


def test_a_fault_in_a_pass_is_found_and_shrunk(cases, monkeypatch):
    def skip_reversal(node):
        return node.inputs[0] if set(node.attrs["key"]) <= {ALL, REVERSED} else None

    monkeypatch.setitem(REWRITES, index, [skip_reversal])
    found, verdict = first_fault(cases, "interpreter")
    case, verdict = shrunk(found, verdict, judge)
    assert verdict.status == "wrong" and len(case.calls) < len(found.calls) and len(case.source) < len(found.source)
    monkeypatch.undo()
    assert judge(case).status == "agreed"


def test_a_fault_in_a_gradient_rule_is_found(cases, monkeypatch):
    def keep_what_was_overwritten(wanted, g, *operands, rule=update.gradient, **attrs):
        return [g, *rule(wanted, g, *operands, **attrs)[1:]]

    monkeypatch.setitem(vars(update), "gradient", keep_what_was_overwritten)
    chosen = [dataclasses.replace(case, gradient="interpreter") for case in cases if case.gradient]
    case, verdict = first_fault(chosen, "gradient")
    assert (verdict.status, verdict.kind) == ("wrong", "slope")
    monkeypatch.undo()
    assert judge(case, ("gradient",)).status == "agreed"


@pytest.mark.parametrize(
    ("statement", "kind"), [("__import__('ctypes').string_at(0)", "SIGSEGV"), ("while True: pass", "hang")]
)
def test_a_run_outlives_a_crash(statement, kind):
    with contextlib.closing(Worker(cpu_seconds=2)) as worker:
        verdict = worker.judge(Case(f"def f(x):\n    {statement}\n", (CALL,)), ("interpreter",))
        assert (verdict.status, verdict.kind) == ("crashed", kind)
        assert worker.judge(Case("def f(x):\n    return x\n", (CALL,)), ("interpreter",)).status == "agreed"
