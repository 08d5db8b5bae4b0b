"""Decides how a loop runs: in Python if it is short, else staged, else unrolled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.backends.interpreter import run_node
from tostatic_runtime.errors import ConversionError, LimitError
from tostatic_runtime.ir import INT, MAX_INT, WHILE, Block, weak

from ..state.arrays import Traced
from ..state.trace import Trace, current
from .branches import if_
from .carries import StagedLoop

MOST_NODES = 100_000  # of one unrolled loop or recursion
MOST_TRIPS = 1_000_000
MOST_OPEN_STEPS = 200_000  # trips or recursive calls, where their number is not known beforehand
MOST_OPEN_TRIPS_WITH_OPS = 25_000
_SAMPLE = 20  # A loop with a count is judged once it has used this fraction of its allowance.
_SHORT_NODES, _SHORT_TRIPS, _SHORT_PYTHON_TRIPS = 256, 32, 2000
_TRIPS_TO_OVERFLOW = 100  # enough for anything that grows as fast as Fibonacci's numbers
_INT = weak(INT)
_MOST_PEELED = 2  # first trips often differ: `total = 0` becomes an array, `previous = None` a tuple


@dataclass
class Loop:
    site: Any
    trip: Callable[[Any], None]
    goes_on: Callable[[Any], bool | Traced]  # whether the trip with this index happens, `count` aside
    count: int | Traced | None = None  # the most trips; None for a `while`
    is_count_fixed: bool = True  # if not, it is a guess, and `goes_on` decides
    can_stage: bool = True

    def run(self) -> None:
        trace = current()
        self.site = self.site, trace.where()
        if isinstance(self.count, Traced):
            self._stage(trace, 0, self.goes_on(0))
            return
        done, go = 0, None
        if (
            self.can_stage
            and not trace.outside.is_pinned(self.site)
            and (self.site, self.count) not in trace.long_loops
        ):
            done, go = self._run_if_short(trace)
        if go is not False:
            self._stage_or_unroll(trace, done, self._test(0) if go is None else go)

    def _test(self, index: int) -> bool | Traced:
        ended = self.is_count_fixed and isinstance(self.count, int) and index >= self.count
        return not ended and self.goes_on(index)

    def _run_if_short(self, trace: Trace) -> tuple[int, bool | Traced | None]:
        """The trips made and the next test; no trips and None if it proved long, and was undone."""
        done, work, trips = 0, trace.work, trace.trips
        with trace.section(staged=False) as attempt:
            while (go := self._test(done)) is True and self._is_short(done, trace.work - work, trace.trips - trips):
                self.trip(done)
                done, trace.trips = done + 1, trace.trips + 1
            if go is False or attempt.irreversible:
                return done, go
            attempt.keep = False
        trace.long_loops.add((self.site, self.count))
        return 0, None

    def _is_short(self, done: int, nodes: int, all_trips: int) -> bool:
        """Judged by what `done` trips have cost: `nodes`, and `all_trips` with those of inner loops."""
        trips = max(self.count if isinstance(self.count, int) else 0, done + 1)
        if not nodes:
            return max(all_trips, 1) * trips <= _SHORT_PYTHON_TRIPS * max(done, 1)
        return trips <= _SHORT_TRIPS and nodes * trips <= _SHORT_NODES * max(done, 1)

    def _stage_or_unroll(self, trace: Trace, done: int, go: bool | Traced) -> None:
        failure: ConversionError | None = None
        first, work = done, trace.work
        while go is not False:
            must_stage = isinstance(go, Traced) and (
                self.count is None or (not self.is_count_fixed and done >= self.count)
            )
            may_stage = done - first <= _MOST_PEELED and not trace.outside.is_pinned(self.site)
            if self.can_stage and (must_stage or may_stage):
                with trace.section(staged=False) as attempt:
                    try:
                        self._stage(trace, done, go)
                        if not must_stage:
                            _require_ints_to_fit(attempt.block)
                            trace.outside.optional.add(self.site)
                        return
                    except ConversionError as error:
                        attempt.keep, failure = False, error if must_stage else failure or error
                        if must_stage:
                            raise
                work = trace.work
            if_(go, lambda index=done: self.trip(index))  # type: ignore[misc]
            done += 1
            self._check_size(done - first, trace.work - work, failure)
            go = self._test(done)
        if failure:
            trace.outside.hints.pinned.add(self.site)  # or an enclosing loop would try to stage it on every pass

    def _check_size(self, done: int, nodes: int, failure: ConversionError | None) -> None:
        count = self.count if isinstance(self.count, int) and self.count >= done else None
        most_trips = MOST_TRIPS if count else MOST_OPEN_TRIPS_WITH_OPS if nodes >= done else MOST_OPEN_STEPS
        is_sampled = done > 1 and (_SAMPLE * nodes > MOST_NODES or _SAMPLE * done > MOST_OPEN_STEPS)
        trips = count if count and is_sampled else done
        if nodes * trips > MOST_NODES * done or trips > most_trips:
            excess = f"{most_trips:,} trips" if trips > most_trips else f"{MOST_NODES:,} ops"
            raise _too_long(excess, failure)

    def _stage(self, trace: Trace, done: int, go: bool | Traced) -> None:
        def trip(index: Traced) -> bool | Traced:
            with trace.unchecked():
                index = index + done if done else index
                following = index + 1
            self.trip(index)
            return self.goes_on(following)

        limit = self.count - done if self.count is not None and self.is_count_fixed else MAX_INT
        StagedLoop(trace, self.site, trip, go is True and not isinstance(limit, Traced)).stage(limit, go)


def _too_long(excess: str, failure: ConversionError | None) -> ConversionError:
    """`failure` is why the loop could not be staged, if that was tried. Its line and its cure are the ones to give."""
    if failure is None:
        cure = "loop over an array or a range, and index only arrays with the loop's variable."
        return LimitError(f"This loop cannot stay a loop, and unrolling it takes more than {excess}.", cure)
    if "unrolling" not in failure.args[0]:
        failure.args = (
            f"{failure.args[0]} So the loop cannot stay a loop, and unrolling it takes more than {excess}.",
        )
    return failure


def _require_ints_to_fit(block: Block) -> None:
    """A Python int that a loop grows by itself, like a factorial, may pass 64 bits. Unrolled, it stays in Python."""
    loop = next(node for node in reversed(block.nodes) if node.op is WHILE)
    (body,), limit = loop.blocks, loop.inputs[0].constant
    carries = [start.constant for start in loop.inputs[2:]]
    on_ints = [
        n
        for n in body.nodes
        if not n.blocks and not n.op.effect and all(v.type == _INT for v in [*n.inputs, *n.outputs])
    ]
    outer = {value: value.constant for node in on_ints for value in node.inputs if value.constant is not None}
    for index in range(min(limit or 0, _TRIPS_TO_OVERFLOW)):
        known = {arg: x for arg, x in zip(body.args, [index, *carries], strict=True) if x is not None} | outer
        for node in on_ints:
            if all(value in known for value in node.inputs):
                try:
                    run_node(node, known)
                except OverflowError:
                    raise LimitError("A Python int passes 64 bits in this loop.", "make it a float.") from None
        carries = [known.get(value) for value in body.yields[1:]]
