"""Functions and `call`, in each consumer of a program."""

from dataclasses import replace

import numpy as np
import pytest

import tostatic as ts
from saving.editing import index_of, variant_of, write_index
from tostatic_runtime import ir
from tostatic_runtime.archive.files import read_model, write_model
from tostatic_runtime.backends import compile_program
from tostatic_runtime.backends.interpreter import interpret
from tostatic_runtime.ops.primitives.elementwise import subtract
from tostatic_runtime.ops.staging.symbolic import Staging, Symbolic
from tostatic_runtime.passes import optimize

X = np.array([0.5, 2.0, 3.0])


def vector():
    return ir.array(ir.FLOAT, (ir.sizes.fresh(),))


def power(n):
    """`square(x) * x ** n`, where the power is recursive."""
    staging, type = Staging(ir.Block([ir.Value(vector(), name="x")])), vector()
    square = ir.Function.declare("square", [type], [type])
    times = ir.Function.declare("times", [type, type, ir.weak(ir.INT)], [type])

    def multiply_n_times(total, x, n):
        def again():
            return staging.make_call(times, [(Symbolic(total) * x_).value, x, subtract(n, 1, weak=True).value])

        x_ = Symbolic(x)
        return staging.branch((Symbolic(n) > 0).value, again, lambda: [total])

    with staging.active():
        staging.define(square, lambda x: [(Symbolic(x) * Symbolic(x) * 1).value])
        staging.define(times, multiply_n_times)
        (x,) = staging.block.args
        staging.block.yields = results = staging.make_call(square, [x])
        if n:
            staging.block.yields = staging.make_call(times, [*results, x, staging.const(n)])
    return ir.Program("power", staging.block)


def names(block):
    return [node.op.name for node in block.walk() if node.op is not ir.CONST]


def saved(program, path):
    """A file whose one program is this one."""
    ts.save(lambda x: x * 2, path, [ts.InputSpec([None], "float64")])
    model = read_model(path)
    method = model.methods["forward"]
    method = replace(method, variants=[replace(variant, program=program) for variant in method.variants])
    write_model(replace(model, methods={"forward": method}), path)
    return path


def test_a_recursive_program_verifies_prints_and_runs(backend):
    ir.verify(program := power(3))
    assert "function @times(" in str(program) and str(program).count("call @times(") == 2
    np.testing.assert_array_equal(compile_program(program, backend).run(X)[0], X**5)


def test_recursion_has_pythons_limit(backend):
    with pytest.raises(RecursionError):
        compile_program(power(10**6), backend).run(X)


def test_a_call_must_prove_the_sizes_that_its_callee_takes_to_be_equal():
    times = power(1).functions[1]
    builder = ir.Builder(ir.Block([ir.Value(vector()), ir.Value(vector())]))
    with pytest.raises(TypeError, match="`times` takes"):
        builder.make_call(times, [*builder.block.args, builder.const(1)])


def test_the_verifier_holds_a_function_to_its_declaration():
    program = power(1)
    times = program.functions[1]
    times.body.yields = times.body.args[-1:]
    with pytest.raises(ir.MalformedProgram, match="`times` yields"):
        ir.verify(program)


def test_passes_optimise_a_copy_of_each_function():
    program = power(2)
    quick = optimize(program)
    assert [names(each.functions[0].body) for each in (program, quick)] == [["multiply"] * 2, ["multiply"]]
    np.testing.assert_array_equal(interpret(quick)(X)[0], X**4)


def test_inlining_leaves_only_recursive_calls():
    ir.verify(program := ir.inline_calls(power(2)))
    assert [function.name for function in program.functions] == ["times"]
    np.testing.assert_array_equal(interpret(program)(X)[0], X**4)


def test_functions_are_saved(tmp_path, backend):
    loaded = ts.load(saved(power(3), tmp_path / "f.tsp"), backend=backend)
    assert [function.name for function in loaded.programs[0].functions] == ["square", "times"]
    np.testing.assert_array_equal(loaded(X), X**5)


EDITS = {
    "there is no item 7": lambda variant: variant["body"]["nodes"][0].update(callee=7),
    "`times` takes": lambda variant: variant["body"]["nodes"][0].update(callee=1),
    "`times` yields": lambda variant: variant["functions"][1]["body"].update(yields=[2]),
    "does not take its parameters": lambda variant: variant["functions"][1]["parameters"].pop(),
    "declaration is not valid": lambda variant: variant["functions"][0].update(results=[3]),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_damaged_function_is_refused(cause, tmp_path):
    index = index_of(path := saved(power(3), tmp_path / "f.tsp"))
    EDITS[cause](variant_of(index))
    write_index(path, index)
    with pytest.raises(ts.LoadError, match=cause):
        ts.load(path)


def test_onnx_inlines_calls_and_refuses_recursion(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    ts.export_onnx(ts.load(saved(power(0), tmp_path / "f.tsp")), path := tmp_path / "f.onnx")
    np.testing.assert_array_equal(runtime.InferenceSession(path).run(None, {"x": X})[0], X**2)
    with pytest.raises(ts.UnsupportedError, match="ONNX has no recursion"):
        ts.export_onnx(ts.load(saved(power(2), tmp_path / "g.tsp")), path)
