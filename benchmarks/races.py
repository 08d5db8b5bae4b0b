"""The suites that set tostatic against its peers, with a process for each contender."""

import sys
from statistics import geometric_mean

from .contenders import CONTENDERS
from .derivatives import DERIVATIVES
from .loop_nests import LOOP_NESTS
from .measure import check_agreement, in_fresh_process, time_in_turns
from .recursion import RECURSIONS
from .report import Target, duration, ratio, table
from .workloads import WORKLOADS


def _time(name, contender, extra):
    case = (WORKLOADS | LOOP_NESTS | RECURSIONS | DERIVATIVES)[name]
    call = CONTENDERS[contender](case, case.arguments(extra))
    return call and time_in_turns(call)[0]


def _race(name, contenders, options):
    """Each contender's best round. A peer that fails is left out, and says why."""
    rounds = {contender: [] for contender in contenders}
    for contender in contenders * options.rounds:
        try:
            rounds[contender] += filter(None, [in_fresh_process(_time, name, contender, options.extra)])
        except Exception as error:
            if contender == "tostatic":
                raise
            print(f"{contender} failed on {name}: {error!r}", file=sys.stderr)
    timings = {contender: min(found, key=lambda t: t.seconds) for contender, found in rounds.items() if found}
    check_agreement(name, {contender: timing.answer for contender, timing in timings.items()})
    return timings


def speedups(results, *peers, field="seconds"):
    """For each case that one of `peers` ran, the best of their times over tostatic's."""
    found = {}
    for name, timings in results.items():
        if theirs := [getattr(timings[peer], field) for peer in peers if peer in timings]:
            found[name] = min(theirs) / getattr(timings["tostatic"], field)
    return found


def _table(results, field, title, ratios):
    rows = [
        {"Case": name, **{contender: duration(getattr(timing, field)) for contender, timing in timings.items()}}
        | ({title: ratio(ratios[name])} if name in ratios else {})
        for name, timings in results.items()
    ]
    return table(rows, ["Case", *CONTENDERS, title])


def _targets(*specifications):
    return [Target(label, of(ratios.values()), bound, False) for label, of, ratios, bound in specifications if ratios]


def race_workloads(name, options):
    return _race(name, options.contenders, options)


def judge_workloads(results):
    best, cold = speedups(results, *list(CONTENDERS)[1:]), speedups(results, "JAX", field="first")
    warm_table = _table(results, "seconds", "Speed over the best peer", best)
    return f"{warm_table}\n\nThe first call:\n\n{_table(results, 'first', 'Speed over JAX', cold)}", _targets(
        ("Workloads: speed over the best peer, geometric mean", geometric_mean, best, 1.5),
        ("Workloads: speed over the best peer, worst", min, best, 0.8),
        ("Workloads: speed of a cold first call over JAX's, geometric mean", geometric_mean, cold, 1),
    )


def race_nests(name, options):
    return _race(name, [each for each in options.contenders if each in ("tostatic", "NumPy", "Numba")], options)


def judge_nests(results):
    over_numba = speedups(results, "Numba")
    return _table(results, "seconds", "Speed over Numba", over_numba), _targets(
        ("Loop nests: speed over Numba, geometric mean", geometric_mean, over_numba, 1),
        ("Loop nests: speed over NumPy, worst", min, speedups(results, "NumPy"), 1),
    )


def judge_recursion(results):
    over_numba = speedups(results, "Numba")
    return _table(results, "seconds", "Speed over Numba", over_numba), _targets(
        ("Recursion: speed over Numba, worst", min, over_numba, 0.67),
    )


def race_derivatives(name, options):
    return _race(name, ["tostatic", "JAX"], options)


def judge_derivatives(results):
    over_jax = speedups(results, "JAX")
    return _table(results, "seconds", "Speed over JAX", over_jax), _targets(
        ("Derivatives: speed over JAX, geometric mean", geometric_mean, over_jax, 1.5),
        ("Derivatives: speed over JAX, worst", min, over_jax, 0.8),
    )
