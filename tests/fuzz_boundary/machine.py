"""The state machine that chooses the steps, and runs of it."""

import itertools
import re
import textwrap
from random import Random

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from fuzz_boundary.topics import ARGUMENT_CHANGES, POINTS, TERMS, TOPICS
from fuzz_boundary.worlds import Pair, replay

CALL = "r = f(a, b, k)"
BODIES = [
    "return {result}",
    "return {result}, {other}",
    "{statement}\nreturn {result}",
    "before = {other}\n{statement}\nreturn before, {result}",
    "if x[0, 0] > 0.3:\n{nested}\nreturn {result}",
    "for _ in range(int(abs(x[0, 0])) % 3 + 1):\n{nested}\nreturn {result}",
    "if x[0, 0] > 0.3:\n    return {result}",
]
# Bodies that fail on some arguments, and recursions that the arguments end.
EXITS = [
    "{statement}\n{hazard}\n{second}\nreturn {result}",
    "for _ in range(int(abs(x[0, 0])) % 3 + 1):\n{nested}\n    {hazard}\nreturn {result}",
    "try:\n{nested}\n    {hazard}\nfinally:\n{second_nested}\nreturn {result}",
    "try:\n{nested}\n    {hazard}\nexcept {caught} as error:\n    print(error)\n{second_nested}\nreturn {result}",
    "try:\n    {hazard}\nexcept {caught}:\n{nested}\n    raise\nelse:\n{second_nested}\nreturn {result}",
    "try:\n{nested}\n    {hazard}\nexcept IndexError:\n    return {result}\n"
    "except Refused as error:\n    print(error.at)",
    "for _ in range(3):\n{nested}\n    try:\n        {hazard}\n    except {caught}:\n        {jump}\n{second_nested}",
    "with {manager}:\n{nested}\n    {hazard}\n{second_nested}\nreturn {result}",
    "def down(x, y, k, n):\n    global count, last\n    if n <= 0:\n        {hazard}\n        return 0\n{nested}\n"
    "    return down({arguments}, n - 1) + 1\nreturn down(x, y, k, {depth}), {result}",
    "def ping(x, y, k, n):\n    global count, last\n{nested}\n    return n > 0 and pong({arguments}, n - 1)\n"
    "def pong(x, y, k, n):\n    global count, last\n    ping(x, y, k, n)\n    {hazard}\n{second_nested}\n"
    "    return True\nwith {manager}:\n    ping(x, y, k, {depth})\nreturn {result}",
]
FILLINGS = {
    "hazard": [
        *("y[int(x[1, 1]) % 5]", "math.sqrt(y[0, 1])", "np.linalg.cholesky(np.diag(x[1]))", "y[y > 4].max()"),
        *("assert y[1, 0] > 0.3, 'low'", "require(x[0, 1] < 0.3, int(y[0, 0]))", "1 / int(y[1, 2])"),
    ],
    "caught": ["Exception", "Exception", "(IndexError, ValueError)", "ArithmeticError", "(Refused, AssertionError)"],
    "jump": ["continue", "break", "return"],
    "manager": ["contextlib.suppress(ValueError, LookupError)", "Announced()", "forgiving()"],
    "arguments": ["x, y, k", "x, y, k", "y, x, k", "x[::-1], y, k"],
    "depth": ["int(abs(x[0, 0])) % 4"],
}
_BATCH = 50  # Hypothesis remembers all that it has drawn, so each batch starts afresh
_NATIVE_EVERY = 12


class Boundary(RuleBasedStateMachine):
    """Defines a function on one or two topics, then changes the world and calls it, again and again."""

    def __init__(self, pair, names, random):
        """Hypothesis chooses the rules. `random` picks the pieces, as each should be as likely as any."""
        super().__init__()
        self.pair, self.choose = pair, random.choice
        chosen = random.choices(names, [TOPICS[name].weight for name in names], k=self.choose([1, 1, 1, 2]))
        self.topics = [TOPICS[name] for name in dict.fromkeys(chosen)]

    @initialize()
    def begin(self):
        for topic in self.topics:
            self.pair.step(topic.setup.strip())
        self.define()
        self.change_what_it_reads()

    def _piece(self, field):
        return self.choose(getattr(self.choose(self.topics), field))

    def _related_change(self):
        """Mostly one that names something which the function names."""
        changes = [change for topic in self.topics for change in topic.changes]
        related = [change for change in changes if _subject(change) in self.words]
        return self.choose(self.choose([related or changes, related or changes, changes]))

    def define(self):
        statement, second, result, other = map(self._piece, ["statements", "statements", "results", "results"])
        pieces = {"statement": statement, "second": second, "result": result, "other": other}
        pieces |= {"nested": _indented(statement), "second_nested": _indented(second)}
        pieces |= {name: self.choose(options) for name, options in FILLINGS.items()}
        body = self.choose(self.choose([BODIES, BODIES, EXITS])).format(**pieces)
        self.words = set(_words(body))
        self.pair.step(f"@jit\ndef f(x, y, k):\n    global count, last\n{_indented(body)}")
        self.pair.step(CALL)

    @rule()
    def change_what_it_reads(self):
        self.pair.step(self._related_change())
        self.pair.step(CALL)

    @rule()
    def change_the_arguments(self):
        self.pair.step(self.choose(ARGUMENT_CHANGES))
        self.pair.step(CALL)

    @rule()
    def use_the_result(self):
        self.pair.step(self.choose(["kept = [*kept[-1:], r]", "scribble(r)", "scribble(kept)"]))
        self.change_what_it_reads()

    @rule()
    def define_another(self):
        self.define()
        self.change_what_it_reads()

    @rule()
    def save_and_load(self):
        if all(topic.can_be_saved for topic in self.topics):
            spec = self.choose(["a, b", "*[ts.InputSpec([None, None], a.dtype)] * 2"])
            spec += self.choose([", k", *[", ts.InputSpec([], np.result_type(k))"] * 2])
            self.pair.step(f"f = reloaded(f, [{spec}])")
            self.pair.step(CALL)
        self.change_what_it_reads()

    @rule()
    def differentiate(self):
        if TOPICS["tensors"] in self.topics or TOPICS["draws"] in self.topics:
            self.pair.step(f"g = slope(lambda v: ({self.choose(TERMS)}) * v[2] + ({self.choose(TERMS)}))")
            self.pair.step(f"r = g(np.array({self.choose(POINTS)}))")
        self.change_what_it_reads()


def _indented(text):
    return textwrap.indent(text, "    ")


def _words(text):
    return re.findall(r"[A-Za-z_]\w*", text)


def _subject(change):
    return next(word for word in _words(change) if word != "del")


def runs(first_seed, names=tuple(TOPICS)):
    """Finished pairs of worlds, without end, and no script twice."""
    seen, numbers = set(), itertools.count(1)
    options = settings(
        max_examples=_BATCH,
        stateful_step_count=6,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    for batch in itertools.count():
        pairs = []

        @seed(f"{first_seed}/{batch}")
        def start(pairs=pairs):
            number = next(numbers)
            pairs.append(Pair("numpy" if number % _NATIVE_EVERY else "native"))
            return Boundary(pairs[-1], names, Random(f"{first_seed}/{number}"))

        run_state_machine_as_test(start, settings=options)
        for pair in pairs:
            if pair.script and tuple(pair.script) not in seen:
                seen.add(tuple(pair.script))
                yield pair


def shrunk(pair):
    """Without each step that its kind of fault does not need."""
    for position in reversed(range(len(pair.script) - 1)):
        shorter = replay(pair.script[:position] + pair.script[position + 1 :], pair.backend)
        if shorter.fault and shorter.fault.kind == pair.fault.kind:
            pair = shorter
    return pair
