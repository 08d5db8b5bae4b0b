"""Sizes and numbers that are known only at run time, and `InputSpec`."""

import numpy as np
import pytest

import tostatic as ts
from differential import X, assert_same_steps, leaf, outcome, scenario
from numpy_versions import has_numpy

USES = {
    "mean": lambda x: (x.mean(), x.var(ddof=1), x.sum() / len(x), x.size, x.shape),
    "max": lambda x: (x.max(), x.argmin()),
    "ends": lambda x: x[0] + x[-2],
    "slices": lambda x: (x[1:-1], x[::-2], x[len(x) // 2 :], x[-3:], x[5:2], x[:100]),
    "stencil": lambda x: x[2:] - 2 * x[1:-1] + x[:-2],
    "broadcast": lambda x: x + np.ones(3),
    "store": lambda x: np.copyto(np.zeros(3), x),
    "pairs": lambda x: x.reshape(-1, 2),
    "made": lambda x: (np.arange(len(x)) * x, np.eye(len(x)) @ x, np.linspace(0, 1, x.size), np.ones_like(x)),
    "joined": lambda x: (np.concatenate([x, x[1:]]), np.tile(x, 2), np.outer(x, x).T, np.roll(x, 2), np.diff(x)),
    "branch": lambda x: x * 2 if len(x) > 2 else x[:1] if x.size else x,
    "loop": lambda x: [x[:k].sum() for k in range(len(x))],
    "compared": lambda x: (x.shape == (3,), x.shape[0] in (1, 2), x.shape == x[1:].shape),
    "weak": lambda x: x.astype(np.float32) / x.shape[0] ** 0.5,
    "sorted": lambda x: (np.sort(x), np.median(x), np.cumsum(x)),
    "item": lambda x: x.item(),
    "text": lambda x: f"{len(x)} of {x.shape}",
}
if has_numpy("2.2"):  # before, an empty array was false
    USES["truth"] = lambda x: bool(x)


@pytest.mark.parametrize("name", USES)
def test_one_program_serves_every_length(name, jit):
    static = jit(USES[name], input_spec=[ts.InputSpec([None], "float64")])
    for n in (3, 0, 1, 2, 6):
        ts.testing.assert_static_matches_eager(static, np.sin(np.arange(1.0, n + 1)), gradients=False)
    assert len(static.programs) == 1
    for n in (3, 6):
        ts.testing.assert_static_matches_eager(static, np.sin(np.arange(1.0, n + 1)))


@pytest.mark.parametrize("use", [np.squeeze, lambda x: x.reshape((1,) * len(x) + (-1,)), lambda x: "abcdefg"[len(x)]])
def test_size_stays_constant_where_the_code_needs_it(use, jit):
    def steps(jit):
        static = jit(lambda x: use(x))
        return (static(np.ones(n)) for n in (2, 3, 1, 4, 1))

    assert_same_steps(steps, jit)


@scenario
def test_sizes_that_varied_together_may_part(jit):
    f = jit(lambda a, b: a * b)
    for m, n in [(2, 2), (3, 3), (4, 1), (1, 5), (4, 5), (0, 1)]:
        yield outcome(f, np.arange(m), np.arange(n))


@scenario
def test_gradient_of_a_size_that_turns_out_to_be_one(jit):
    f = jit(lambda a, b: (a * b).sum())
    for m, n in [(2, 2), (3, 3), (4, 1), (1, 5), (1, 1), (6, 6)]:
        a, b = leaf(np.arange(m) + 1.0), leaf(np.arange(n) + 2.0)
        yield ts.grad(f(a, b), [a, b])


def test_forty_lengths_and_rates_make_at_most_three_programs(backend):
    def step(x, rate):
        return x - rate * (x - x.mean())

    static = ts.to_static(step, backend=backend)
    for k in range(40):
        ts.testing.assert_static_matches_eager(static, np.arange(k + 2, dtype="f4"), 0.01 * k, gradients=False)
    assert len(static.programs) <= 3


def test_program_size_follows_the_source(jit):
    def smooth(m):
        for i in range(1, len(m)):
            for j in range(1, len(m)):
                m[i, j] += m[i - 1, j] * m[i, j - 1]

    static = jit(smooth)
    static.explain(np.zeros((300, 300)))
    text = str(static.programs[0])
    assert text.count("while(") == 2 and len(text.splitlines()) < 60


@scenario
def test_long_loop_over_layers_is_unrolled(jit):
    layers = [np.tanh, np.sin, lambda v: v + 1] * 20

    @jit
    def f(x):
        for i in range(len(layers)):
            x = layers[i](x)
        return x

    yield f(X)


@pytest.fixture
def product(jit):
    specs = [ts.InputSpec(["batch", 3], "float32", "rows"), {"w": ts.InputSpec(["batch"], "float32")}, None]
    return jit(lambda a, named, k=1: a.T @ named["w"] * k, input_spec=specs)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("a", "named", "error", "said"),
    [
        (ones(2, 4), {"w": ones(2)}, ValueError, "rows"),
        (ones(3), {"w": ones(3)}, ValueError, "rows"),
        (ones(2, 3), {"w": ones(1)}, ValueError, "batch is 2"),
        (np.ones((2, 3)), {"w": ones(2)}, TypeError, "float64"),
        ([[1, 2, 3]], {"w": ones(1)}, TypeError, "list"),
        (ones(2, 3), {"v": ones(2)}, TypeError, "structure"),
    ],
)
def test_spec_is_enforced_before_and_after_a_capture(product, a, named, error, said):
    for _ in range(2):
        with pytest.raises(error, match=said):
            product(a, named, 1)
        assert product(ones(5, 3), {"w": ones(5)}, 1).tolist() == [5, 5, 5]


def test_spec_follows_keywords_and_defaults(product):
    assert product(named={"w": ones(2)}, a=ones(2, 3), k=2).tolist() == [4, 4, 4]
    assert product(ones(2, 3), {"w": ones(2)}).tolist() == [2, 2, 2]


def test_one_array_for_two_specs(jit):
    f = jit(lambda a, b: a.sum() + b.sum(), input_spec=[ts.InputSpec([2]), ts.InputSpec([None])])
    x = ones(2)
    assert f(x, x) == 4
    with pytest.raises(ValueError, match="InputSpec"):
        f(*[ones(3)] * 2)


def test_spec_of_a_method_skips_self(jit):
    class Scale:
        @jit(input_spec=[ts.InputSpec([None])])
        def apply(self, x):
            return x * 2

    assert [len(Scale().apply(ones(n))) for n in (1, 2, 3)] == [1, 2, 3]
    assert len(Scale.apply.programs) == 1


@pytest.mark.parametrize("arguments", [([-2],), ([1.5],), ([2], "U3"), (3,)])
def test_bad_spec(arguments):
    with pytest.raises((TypeError, ValueError)):
        ts.InputSpec(*arguments)
