"""Chooses how a loop is traced: unrolled if it is short, else staged, else peeled or unrolled after all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tostatic_runtime.backends.interpreter import run_node
from tostatic_runtime.errors import ConversionError, LimitError
from tostatic_runtime.ir import INT, MAX_INT, WHILE, Block, Loop, weak

from ..state.arrays import Traced
from ..state.trace import Trace, bookkeeping, current
from .branches import if_
from .carries import StagedLoop

MOST_NODES = 100_000  # of one unrolled loop or recursion
MOST_ITERATIONS = 1_000_000
MOST_OPEN_STEPS = 200_000  # iterations or recursive calls, where their number is not known beforehand
MOST_OPEN_ITERATIONS_WITH_OPS = 25_000
_SAMPLE = 20  # A loop with a count is judged once it has used this fraction of its allowance.
_SHORT_NODES, _SHORT_ITERATIONS, _SHORT_PYTHON_ITERATIONS = 256, 32, 2000
_ITERATIONS_TO_OVERFLOW = 100  # enough for anything that grows as fast as Fibonacci's numbers
_INT = weak(INT)
_MOST_PEELED = 2  # first iterations often differ: `total = 0` becomes an array, `previous = None` a tuple


@dataclass
class PythonLoop:
    site: Any
    iteration: Callable[[Any], None]
    continues: Callable[[Any], bool | Traced]  # whether the iteration with this index happens, `count` aside
    count: int | Traced | None = None  # the most iterations; None for a `while`
    is_count_fixed: bool = True  # if not, it is a guess, and `continues` decides
    can_stage: bool = True

    def run(self) -> None:
        trace = current()
        self.site = self.site, trace.where()
        if isinstance(self.count, Traced):
            self._stage(trace, 0, self.continues(0))
            return
        done, condition = 0, None
        if self.can_stage and self.site not in trace.specialised and (self.site, self.count) not in trace.long_loops:
            done, condition = self._run_if_short(trace)
        if condition is not False:
            self._stage_or_unroll(trace, done, self._test(0) if condition is None else condition)

    def _test(self, index: int) -> bool | Traced:
        ended = self.is_count_fixed and isinstance(self.count, int) and index >= self.count
        return not ended and self.continues(index)

    def _run_if_short(self, trace: Trace) -> tuple[int, bool | Traced | None]:
        """Unroll tentatively. Returns the iterations made and the next condition, or (0, None) after a rollback."""
        done, work, iterations = 0, trace.work, trace.iterations
        with trace.transaction(staged=False) as tentative:
            while (condition := self._test(done)) is True and self._is_short(
                done, trace.work - work, trace.iterations - iterations
            ):
                self.iteration(done)
                done, trace.iterations = done + 1, trace.iterations + 1
            if condition is False or tentative.irreversible:
                return done, condition
            tentative.keep = False
        trace.long_loops.add((self.site, self.count))
        return 0, None

    def _is_short(self, done: int, nodes: int, all_iterations: int) -> bool:
        """Whether the whole loop is short, extrapolating from `done` iterations. Both counts include inner loops."""
        iterations = max(self.count if isinstance(self.count, int) else 0, done + 1)
        if not nodes:
            return max(all_iterations, 1) * iterations <= _SHORT_PYTHON_ITERATIONS * max(done, 1)
        return iterations <= _SHORT_ITERATIONS and nodes * iterations <= _SHORT_NODES * max(done, 1)

    def _stage_or_unroll(self, trace: Trace, done: int, condition: bool | Traced) -> None:
        failure: ConversionError | None = None
        first, work = done, trace.work
        while condition is not False:
            must_stage = isinstance(condition, Traced) and (
                self.count is None or (not self.is_count_fixed and done >= self.count)
            )
            may_stage = done - first <= _MOST_PEELED and self.site not in trace.specialised
            if self.can_stage and (must_stage or may_stage):
                with trace.transaction(staged=False) as tentative:
                    try:
                        self._stage(trace, done, condition)
                        if not must_stage:
                            _require_ints_to_fit(tentative.block)
                            trace.speculated.add(self.site)
                        return
                    except ConversionError as error:
                        tentative.keep, failure = False, error if must_stage else failure or error
                        if must_stage:
                            raise
                work = trace.work
            if_(condition, lambda index=done: self.iteration(index))  # type: ignore[misc]
            done += 1
            self._check_size(done - first, trace.work - work, failure)
            condition = self._test(done)
        if failure:
            trace.specialised.add(self.site)  # or an enclosing loop would try to stage it on every pass

    def _check_size(self, done: int, nodes: int, failure: ConversionError | None) -> None:
        count = self.count if isinstance(self.count, int) and self.count >= done else None
        most_iterations = (
            MOST_ITERATIONS if count else MOST_OPEN_ITERATIONS_WITH_OPS if nodes >= done else MOST_OPEN_STEPS
        )
        is_sampled = done > 1 and (_SAMPLE * nodes > MOST_NODES or _SAMPLE * done > MOST_OPEN_STEPS)
        iterations = count if count and is_sampled else done
        if nodes * iterations > MOST_NODES * done or iterations > most_iterations:
            excess = f"{most_iterations:,} iterations" if iterations > most_iterations else f"{MOST_NODES:,} ops"
            raise _too_long(excess, failure)

    def _stage(self, trace: Trace, done: int, condition: bool | Traced) -> None:
        def iteration(index: Traced) -> bool | Traced:
            with trace.unchecked():
                index = index + done if done else index
                following = index + 1
            self.iteration(index)
            return self.continues(following)

        limit = self.count - done if self.count is not None and self.is_count_fixed else MAX_INT
        StagedLoop(trace, self.site, iteration, condition is True and not isinstance(limit, Traced)).stage(
            limit, condition
        )


def _too_long(excess: str, failure: ConversionError | None) -> ConversionError:
    """The error for a loop that is too long to unroll. It extends `failure`, the reason why staging failed, if any."""
    if failure is None:
        cure = "loop over an array or a range, and index only arrays with the loop's variable."
        failure = LimitError(f"This loop cannot stay a loop, and unrolling it takes more than {excess}.", cure)
    elif not failure.mentions_unrolling:
        reason = f"So the loop cannot stay a loop, and unrolling it takes more than {excess}."
        failure.args = (f"{failure.args[0]} {reason}",)
    failure.mentions_unrolling = True
    return failure


@bookkeeping()
def _require_ints_to_fit(block: Block) -> None:
    """Refuse to stage a loop whose own arithmetic overflows 64 bits, as a factorial does. Unrolled, it is exact."""
    loop = Loop(next(node for node in reversed(block.nodes) if node.op is WHILE))
    body, limit = loop.body, loop.limit.constant
    carries = [start.constant for start in loop.starts]
    on_ints = [
        n
        for n in body.nodes
        if not n.blocks and not n.op.effect and all(v.type == _INT for v in [*n.inputs, *n.outputs])
    ]
    outer = {value: value.constant for node in on_ints for value in node.inputs if value.constant is not None}
    for index in range(min(limit or 0, _ITERATIONS_TO_OVERFLOW)):
        known = {
            arg: x for arg, x in zip([loop.index, *loop.args], [index, *carries], strict=True) if x is not None
        } | outer
        for node in on_ints:
            if all(value in known for value in node.inputs):
                try:
                    run_node(node, known)
                except OverflowError:
                    raise LimitError("A Python int passes 64 bits in this loop.", "make it a float.") from None
        carries = [known.get(value) for value in loop.nexts]
