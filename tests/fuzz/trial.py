"""Holds one case, in plain NumPy, against each way to run it."""

import dataclasses
import functools
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import tostatic as ts
from fuzz.case import data, fenced_data
from fuzz.liberties import is_allowed, rounding_slack, trips_numpy
from fuzz.outcomes import Difference, difference, observe
from fuzz.props import Stuck
from fuzz.rows import rows_difference
from fuzz.slopes import NoSlope, slope_difference
from fuzz.tangents import tangents_difference
from fuzz.verdict import ROUTES, Verdict

_MISFIT = "does not fit the saved program"


def _is_declined(call, message):
    """A loaded copy may refuse arguments that overlap or are not in C order."""
    return ("y = x" in call or "is in C order" in message) and _MISFIT in message


def judge(case, routes=ROUTES):
    """The first fault; else the first refusal, which ends the trial if it is of the function itself."""
    trial = _Trial(case)
    verdict = Verdict(counts=trial.counts)
    for route in routes:
        if route == "saved" and not case.is_saved:
            continue
        try:
            found = trial.check(route)
        except ts.ConversionError as error:
            verdict = Verdict("refused", route, f"{type(error).__name__}: {error.args[0]}", str(error), trial.counts)
            if route in ("interpreter", "native"):
                break
        except Exception as error:
            return Verdict("crashed", route, type(error).__name__, traceback.format_exc(-4), trial.counts)
        else:
            if found:
                return Verdict("wrong", route, found.kind, found.detail, trial.counts)
    return verdict


class _Trial:
    def __init__(self, case):
        self.case, self.counts, self.plain = case, Counter(), case.function()
        self.specs = eval(case.input_spec, {"InputSpec": ts.InputSpec})
        self.expected = {call: observe(self.plain, call) for call in case.calls if not trips_numpy(case, call)}

    @functools.cached_property
    def interpreter(self):
        return ts.to_static(self.plain, input_spec=self.specs, backend="numpy")

    @functools.cached_property
    def native(self):
        return ts.to_static(self.plain, input_spec=self.specs, backend="native")

    @functools.cached_property
    def checkpointed(self):
        backend = "native" if self.case.gradient == "native" else "numpy"
        return ts.to_static(self.plain, input_spec=self.specs, backend=backend, gradient_memory=0)

    @functools.cached_property
    def saved(self):
        static = self.native if self.native.programs else self.interpreter
        for call in () if static.programs else self.case.calls:
            observe(static, call)
        with tempfile.TemporaryDirectory() as folder:
            ts.save(static, path := Path(folder, "f.tsp"))
            return ts.load(path, backend="numpy")

    def check(self, route):
        self.case.show_source()  # another route may have made a variant of the case
        if route == "vmap":
            return rows_difference(self.case, self.counts)
        if route == "forward":
            return tangents_difference(self.case, self.counts)
        if route == "checkpointed":
            return self.check_gradient(route)
        return self.check_gradient(self.case.gradient) if route == "gradient" else self.check_values(route)

    def check_values(self, route):
        fn = getattr(self, route)
        for call, expected in self.expected.items():
            if route == "saved" and type(expected.error) is Stuck:  # a file raises the nearest built-in class
                expected = dataclasses.replace(expected, error=ArithmeticError())
            found = observe(fn, call, fenced_data if route == "native" else data)
            unlike = difference(found, expected)
            if not unlike:
                self.counts["calls that raise alike" if expected.error else "calls that return alike"] += 1
            elif _is_declined(call, str(found.error)):
                self.counts["calls that a loaded copy declines"] += 1
            elif is_allowed(self.case, call, found, expected):
                self.counts["calls that differ as the manual allows"] += 1
            else:
                return Difference(unlike.kind, f"{unlike.detail}\nfor {call}")
        self.counts[f"programs checked: {route}"] += 1
        return None

    def check_gradient(self, way):
        checked = 0
        for call, expected in self.expected.items() if way else ():
            try:
                unlike = slope_difference(self.plain, getattr(self, way), call)
            except NoSlope:
                continue
            if unlike and unlike.kind.endswith("slope") and rounding_slack(self.case, call, expected) is None:
                continue  # it stands at a jump that is too narrow for differences to see
            if unlike and _MISFIT not in unlike.detail:  # a saved program may lack a gradient
                return Difference(unlike.kind, f"{unlike.detail}\nfor {call}")
            checked += not unlike
        self.counts.update({"gradients checked": checked, "programs checked: gradient": checked > 0})
        return None
