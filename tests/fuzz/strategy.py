"""The Hypothesis strategy for cases: the outline of a function, its signature, and the calls to make."""

import random
import warnings
from dataclasses import dataclass

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from fuzz.case import LIBRARIES, Case, arguments
from fuzz.expressions import Misfit
from fuzz.statements import Writer

_SIMPLE = st.sampled_from(
    ["write", "assign"] * 5 + ["write", "effect", "effect", "hazard"] + ["define", "collect", "collect"] * 2
)
# With the number of blocks that each has.
_COMPOUND = st.sampled_from(
    [("if", 1), ("if", 2), ("for", 1), ("exit", 1), ("for", 1), ("while", 1)] * 3
    + [("if", 3), ("for", 2), ("while", 2), ("call", 1), ("call", 1), ("match", 2), ("optional", 1)]
    + [("try", 3), ("try", 4), *[("try", 2), ("with", 1)] * 3, *[("recursion", 2)] * 2]
)
_SHAPES = st.sampled_from(["n,", "n,", "n,", "n, m", "n, m", "n, n", "m,", "m, n", "n, 1", "3,", "2, n, m"])
_SMOOTH = ["float64"] * 6 + ["int64", "bool"]
_MIXED = ["float64", "float32", "int64"] * 4 + ["int32", "uint8", "bool"] * 2
# Not uint32, for which NumPy's own loops differ, with no warning, on a float that does not fit.
_MIXED += ["int8", "int16", "uint16", "uint64", "float16", "complex128"]
# How an array lies in memory, from its shape.
_LAYOUTS = st.sampled_from(["data({}, ({}), {})"] * 7 + ["data({}, ({})[::-1], {}).T", "data({}, ({}), {})[::-1]"])
_SECOND = st.sampled_from([None] * 25 + ["x", "x[::-1]", "x[1:]"])
_SAMPLE_SIZES = (5, 3), (4, 7)
_SMALL, _EDGES, _TAILS = st.integers(2, 7), st.integers(0, 2), st.sampled_from([8, 9, 15, 16, 17, 31, 33, 37])


@dataclass(frozen=True)
class Array:
    shape: str
    dtype: str
    layout: str

    def made(self, seed, n, m, flavour):
        shape = self.shape.replace("n", str(n)).replace("m", str(m))
        return self.layout.format(seed, shape, f"{self.dtype!r}, {flavour!r}")

    def spec(self, sizes):
        return f"InputSpec({list(eval(self.shape, sizes))}, {self.dtype!r})"


@dataclass(frozen=True)
class Signature:
    """`f(x, y, n, s)`: two arrays, an int and a float."""

    x: Array
    y: Array | str  # or else a view of `x`
    numbers: tuple[str, str]  # the types of `n` and `s`

    def call(self, chance, n, m, flavour):
        seed = chance.randrange(1000)
        y = self.y if isinstance(self.y, str) else self.y.made(seed + 1, n, m, flavour)
        count = self.numbers[0].format(chance.choice([0, 1, 2, 3, 3, 5, -1]))
        scale = self.numbers[1].format(chance.choice([0.5, -1.25, 2.0, 0.0, 1.0, 0.7]))
        return f"x = {self.x.made(seed, n, m, flavour)}; y = {y}; n = {count}; s = {scale}"

    def input_spec(self, sizes):
        y = "None" if isinstance(self.y, str) else self.y.spec(sizes)
        return f"[{self.x.spec(sizes)}, {y}, InputSpec([], 'int64'), InputSpec([], 'float64')]"


@st.composite
def outlines(draw, statements, depth=0):
    """A block of about so many statements, nested ones included: a list of `(kind, *blocks)`."""
    block = []
    while statements:
        if statements > 1 and depth < 3 and draw(st.integers(0, 9)) < (6, 5, 4)[depth]:
            (kind, count), statements = draw(_COMPOUND), statements - 1
            shares = [draw(st.integers(1, max(1, statements // count))) for _ in range(count)]
            block.append((kind, *(draw(outlines(share - (kind == "exit"), depth + 1)) for share in shares)))
            statements = max(0, statements - sum(shares))
        else:
            block.append((draw(_SIMPLE),))
            statements -= 1
    return block


@st.composite
def signatures(draw, dtypes):
    x, y = (Array(draw(_SHAPES), draw(st.sampled_from(dtypes)), draw(_LAYOUTS)) for _ in range(2))
    numbers = draw(st.sampled_from(["{}", "{}", "np.int64({})"])), draw(st.sampled_from(["{}", "{}", "np.float64({})"]))
    return Signature(x, draw(_SECOND) or y, numbers)


@st.composite
def cases(draw):
    gradient = draw(st.sampled_from([""] * 12 + ["interpreter", "interpreter", "native", "saved"]))
    signature = draw(signatures(_SMOOTH if gradient else _MIXED))
    outline = draw(outlines(draw(st.sampled_from([2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 10]))))
    # Sizes are constants, are declared to vary, or are found to, which takes several programs.
    sizing = draw(
        st.sampled_from(["fixed", "fixed", "fixed", "named", "named", "named", "open", "open", "open", "learnt"])
    )
    is_large = not gradient and draw(st.integers(0, 24)) == 7
    sizes = [
        draw(st.tuples(*pair)) for pair in [(_SMALL, _SMALL), (_TAILS, _SMALL), (_EDGES, _SMALL), (_SMALL, _EDGES)]
    ]
    sizes += [(190, 131)] * is_large
    if sizing == "fixed":
        sizes = [sizes[-1] if is_large else draw(st.sampled_from([sizes[0], sizes[0], *sizes, sizes[1][::-1]]))] * 4

    # Expressions take thousands of choices, most of them thrown away, which would cost more to record than to run.
    chance = random.Random(repr((draw(st.integers(0, 2**32)), signature, outline, sizes)))
    flavours = ["smooth", "smooth", "exact", "smooth"] if gradient else ["exact", "smooth", "exact", "wild", "exact"]
    calls = [signature.call(chance, n, m, flavour) for (n, m), flavour in zip(sizes, flavours, strict=False)]
    calls.append(signature.call(chance, *sizes[0], "smooth" if gradient else "wild"))
    named = {"fixed": sizes[0], "named": "nm", "open": (None, None)}.get(sizing)
    input_spec = signature.input_spec(dict(zip("nm", named, strict=True))) if named else "None"
    is_saved = gradient == "saved" or chance.random() < 0.25
    allowed = {"long_loops": not is_large, "outer_state": not is_saved}
    source = _source(chance, signature, outline, _SMOOTH if gradient else _MIXED, allowed)
    return Case(source, tuple(calls), input_spec, is_saved, gradient)


def _source(chance, signature, outline, dtypes, allowed):
    samples = [
        LIBRARIES | {"print": lambda *_: None} | arguments(signature.call(chance, n, m, "smooth"))
        for n, m in _SAMPLE_SIZES
    ]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return Writer(chance, samples, dtypes, **allowed).function("xyns", outline)
        except Misfit:
            reject()
