"""A new op, or a new region op, is handled through its record or refused. Nothing goes by an op's name."""

import ast
from pathlib import Path

import numpy as np
import pytest

import tostatic as ts
import tostatic_runtime
from tostatic_runtime import ir
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.errors import GradientError
from tostatic_runtime.ir.op import InternalOp, structural
from tostatic_runtime.ops.primitives.reductions import cumsum
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic, trace
from tostatic_runtime.passes import optimize
from tostatic_runtime.transforms.handlers.lowering import TryLowering

X = np.array([0.5, 2.0, 3.0])


class Twice(ir.RegionView):
    """Applies its block to its operand, and then to the result."""

    titles = ("body",)

    def flows(self):
        (body,), (start,) = self.node.blocks, self.node.inputs
        return [ir.Flow(start, *body.args), ir.Flow(*body.yields, *body.args), ir.Flow(*body.yields, self.node.output)]

    def replay(self, builder, values):
        (start,) = ir.rename(self.node.inputs, values)
        return [twice(builder, start, lambda x: builder.replay(self.node.blocks[0], [x], values)[0])]

    def execute(self, operands):
        return (yield self.node.blocks[0], (yield self.node.blocks[0], operands))


TWICE = InternalOp("twice", structural, structural, many=True, regions=Twice)


def twice(builder, start, step):
    with builder.inside(ir.Block([ir.Value(start.type)])) as body:
        body.yields = [step(*body.args)]
    return builder.append(TWICE, [start], {}, [body]).add_output(start.type)


def with_new_regions():
    """Two regions that differ only in their blocks, and a value that only a block reads."""
    staging = Staging(ir.Block([ir.Value(ir.describe(X))]))
    with staging.active():
        (x,) = staging.block.args
        outer = np.exp(Symbolic(x)) * 1
        steps = lambda y: (np.cos(outer), Symbolic(y) * 1 + outer)[1].value, lambda y: np.sin(Symbolic(y)).value
        staging.block.yields = [twice(staging, x, step) for step in steps]
    return ir.Program("regions", staging.block)


def test_a_new_region_op_is_replayed_optimised_and_interpreted():
    program = with_new_regions()
    builder = ir.Builder(ir.Block([ir.Value(ir.describe(X))]))
    builder.block.yields = builder.replay(program.body, builder.block.args)
    quick = optimize(ir.Program("replayed", builder.block))
    assert [node.op.name for node in quick.body.walk()] == ["exp", "twice", "add", "twice", "sin"]
    np.testing.assert_allclose(interpret(quick)(X), [X + 2 * np.exp(X), np.sin(np.sin(X))])


def test_a_try_is_not_lowered_round_a_new_region_op_that_may_fail():
    staging = Staging(ir.Block([ir.Value(ir.describe(X)), ir.Value(ir.weak(ir.INT))]))
    x, i = staging.block.args

    def body():
        staging.landing_pad({"to": 1}, lambda error: [])
        return [twice(staging, x, lambda y: (Symbolic(y) * Symbolic(y)[Symbolic(i)]).value)]

    with staging.active():
        (result,) = staging.try_(1, body, lambda: [x])
    with pytest.raises(GradientError, match="errors from inside `twice`"):
        TryLowering().lower(result.producer)


def test_onnx_refuses_a_new_region_op():
    pytest.importorskip("onnx")
    from tostatic.onnx.model import model_of
    from tostatic_runtime.signature import Input

    with pytest.raises(ts.UnsupportedError, match="ONNX has no op for `twice`"):
        model_of(
            with_new_regions(), [Input("x", ir.Kind.ARRAY, X.dtype, X.shape, differentiable=False)], [0], {}, ["a", "b"]
        )


def test_the_verifier_holds_a_node_to_its_schema():
    program = trace(lambda x: cumsum(x, axis=0), [ir.describe(X)])
    program.body.nodes[0].attrs = {"axis": 1}
    with pytest.raises(ir.MalformedProgram, match="`axis` cannot be 1"):
        ir.verify(program)


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="already an op named `cumsum`"):
        ir.Op("cumsum", structural, structural)
    assert ir.REGISTRY["cumsum"] is cumsum


def lines_going_by_name(tree):
    """The lines where `op.name` is compared, is a key, or has a method called on it."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare():
                parts = [node.left, *node.comparators]
            case ast.Subscript(ctx=ast.Load()):
                parts = [node.slice]
            case ast.Call(func=ast.Attribute(attr="get")):
                parts = node.args[:1]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                parts = [node.func.value]
            case ast.Match():
                parts = [node.subject]
            case _:
                continue
        if any(isinstance(x, ast.Attribute) and ast.unparse(x).split(".")[-2:] == ["op", "name"] for x in parts):
            yield node.lineno


def test_no_code_goes_by_the_name_of_an_op():
    assert list(lines_going_by_name(ast.parse("node.op.name in NAMES\nRULES[op.name]\nprint(op.name)"))) == [1, 2]
    files = [path for package in (ts, tostatic_runtime) for path in Path(package.__file__).parent.rglob("*.py")]
    texts = {path: text for path in files if "op.name" in (text := path.read_text())}
    assert [f"{path}:{line}" for path, text in texts.items() for line in lines_going_by_name(ast.parse(text))] == []
