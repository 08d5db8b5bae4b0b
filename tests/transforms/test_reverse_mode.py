"""The stages of reverse mode one by one, and the ops that it has to see through or refuse."""

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.analysis.nesting import Nesting
from tostatic_runtime.backends import compile_program
from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir import FLOAT, Block, Builder, Flow, Function, Program, RegionView, active, array, verify
from tostatic_runtime.ir.op import InternalOp, structural
from tostatic_runtime.ops.primitives.lists import list_attrs, list_get, list_new, list_put
from tostatic_runtime.ops.staging.symbolic import Symbolic, trace
from tostatic_runtime.passes import optimize, remove_dead_code
from tostatic_runtime.transforms.residual_nodes import REQUESTS
from tostatic_runtime.transforms.residuals.planning import ResidualPlanner
from tostatic_runtime.transforms.reverse_mode import ReverseMode
from tostatic_runtime.transforms.split import split
from tostatic_runtime.transforms.vjp.reverse import Gradient, vjp

X = np.linspace(0.1, 1.0, 4)
VECTOR = array(FLOAT, X.shape)


def recurrence(w, x):
    y = np.ones_like(x)
    for i in range(1, len(x)):
        h = np.exp(w * y[i - 1])
        y[i] = h * (x[i] + 1)
    return np.sum(y)


def captured(fn, *args):
    static = ts.to_static(fn, backend="numpy")
    static(*args)
    return static.programs[0].clone()


def abstract_backward(program):
    nesting, seed = Nesting([program.body]), Gradient(Builder(program.body).const(np.float64(1)))
    seeds = [(program.outputs[0], seed)]
    before = str(program)
    backward, (gradient,) = vjp(nesting, program.body.nodes, seeds, program.inputs[:1], may_bypass=True)
    backward.yields = [gradient.value]
    remove_dead_code(backward)
    return nesting, backward, before


def test_neither_differentiation_nor_planning_edits_the_forward_program():
    program = captured(recurrence, -X, np.zeros((40, 4)))
    nesting, backward, before = abstract_backward(program)
    ResidualPlanner(nesting, (), reads_back=True).plan_for(backward)
    assert str(program) == before
    assert any(node.op in REQUESTS for node in backward.walk())
    assert not any(map(nesting.is_inner, backward.free_values()))


@pytest.mark.parametrize(
    ("width", "stored", "recomputed"), [(4, ["exp"], ["add", "index"]), (4096, [], ["add", "exp", "index", "multiply"])]
)
def test_the_plan_of_a_recurrence(width, stored, recomputed):
    nesting, backward, _ = abstract_backward(captured(recurrence, -np.ones(width), np.zeros((40, width))))
    plan = ResidualPlanner(nesting, (), reads_back=True).plan_for(backward)

    def rows(values):
        return sorted(str(value.producer) for value in values if value.type.shape)

    assert (rows(plan.stored), rows(plan.read_back), rows(plan.recomputed)) == (stored, ["index"], recomputed)


def test_nothing_is_stored_for_a_gradient_that_is_not_used():
    def f(x):
        y = x
        for _ in range(40):
            y = np.where(y > 0.5, y * 0.5, y + 0.25)[::-1][:, None][:, 0]
        return np.sum(y[:2])

    pushes = [node for node in captured(ts.value_and_grad(f), X).body.walk() if node.op is list_put]
    assert [node.inputs[2].type.dtype for node in pushes] == [bool]


def test_a_long_chain_of_cheap_ops_is_not_recomputed_whole():
    def chain(y):
        for _ in range(600):
            y = -y
        return y * y

    program = trace(lambda x: np.sum(active.tracer.repeat(2, [x], lambda i, y: [chain(y)])[0]), [VECTOR])
    np.testing.assert_allclose(gradient_in_place(program), 4 * X**3)


def run(program, *args):
    verify(program)
    return compile_program(optimize(program), "numpy").run(*args)


def gradient_in_place(program):
    """As inside a converted function."""
    body = program.body
    seeds = [(body.yields[0], Gradient(Builder(body).const(np.float64(1))))]
    (gradient,) = ReverseMode([body], body.args).pull_back(body.nodes[:], seeds, body.args, body, gives_masks=False)
    return run(Program("gradient", Block(body.args, body.nodes, [gradient.value] if gradient else [])), X)[0]


def gradient_by_splitting(program):
    """As for a converted function of Tensors."""
    parts = split(program, [True], ())
    held = [X, *run(parts.forward, X)]
    return run(parts.from_outputs.program("f"), *(held[k] for k in parts.saved), np.float64(1), True)[0]


def function_of(body):
    code = trace(body, [VECTOR])
    return Function("f", code.body, [value.type for value in code.outputs])


def call(function, x):
    return [*map(Symbolic, active.tracer.make_call(function, [x.value]))]


@pytest.mark.parametrize("gradient", [gradient_in_place, gradient_by_splitting])
def test_a_call_is_differentiated(gradient):
    sine = function_of(np.sin)
    both = function_of(lambda x: (x, list_put(list_new(**list_attrs(VECTOR)), 0, call(sine, x)[0])))

    def step(i, y):
        same, items = call(both, y)
        return [same * list_get(items, 0)]

    program = trace(lambda x: np.sum(active.tracer.repeat(2, call(sine, x), step)[0]), [VECTOR])

    def plain(x):
        y = np.sin(x)
        for _ in range(2):
            y = y * np.sin(y)
        return np.sum(y)

    np.testing.assert_allclose(gradient(program), ts.value_and_grad(plain)(X)[1])


@pytest.mark.parametrize("gradient", [gradient_in_place, gradient_by_splitting])
def test_a_recursive_call_is_differentiated(gradient):
    def halving(x):
        halving = Function.declare("halving", [VECTOR], [VECTOR])

        def body(y):
            y = Symbolic(y)
            return [active.tracer.choose(np.sum(y) > 1, lambda: call(halving, y / 2)[0], lambda: y).value]

        return np.sum(call(active.tracer.define(halving, body), x)[0])

    np.testing.assert_allclose(gradient(trace(halving, [VECTOR])), np.full(4, 0.25))


class Once(RegionView):
    titles, replay, execute = ("body",), None, None

    def flows(self):
        return [Flow(self.node.blocks[0].yields[0], self.node.output)]


def test_a_region_that_is_not_understood_is_refused():
    def wrapped(x):
        with active.tracer.inside(Block()) as block:
            block.yields = [np.sin(x).value]
        node = active.tracer.append(
            InternalOp("once", structural, structural, many=True, regions=Once), [], {}, [block]
        )
        return np.sum(Symbolic(node.add_output(VECTOR)))

    with pytest.raises(GradientError, match="`once` has no gradient"):
        gradient_in_place(trace(wrapped, [VECTOR]))
