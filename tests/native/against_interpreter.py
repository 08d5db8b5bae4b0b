"""Runs a program natively and in the interpreter, and demands the same outcome."""

import numpy as np

from tostatic_runtime.backends import compile_program
from tostatic_runtime.backends.cpu.compiler import Cpu
from tostatic_runtime.backends.loops import lower
from tostatic_runtime.backends.loops.ir.statements import FusedKernel
from tostatic_runtime.ir import MAX_INT, Kind, active, describe, sizes
from tostatic_runtime.ops.staging.symbolic import Symbolic, trace
from tostatic_runtime.passes import optimize
from tostatic_runtime.passes.donation import donate


def program_of(fn, *args, run_time_sizes=False):
    """With `run_time_sizes`, every axis has a symbol of its own, so nothing is known of any."""
    types = [describe(arg).but() for arg in args]
    if run_time_sizes:
        types = [type.but(shape=tuple(sizes.fresh() for _ in type.shape)) for type in types]
    return trace(fn, types)


def native(fn, *args, **options):
    return compile_program(program_of(fn, *args, **options), "native")


def statements(program, kind):
    """Those of one kind in the program's scheduled loop IR, at any depth."""
    return [statement for statement in lower(program, Cpu())[0].body.walk() if isinstance(statement, kind)]


def optimized(static, *args):
    """The program that a converted function runs on these arguments."""
    static.explain(*args)
    compiled = static._captures[-1][0].compiled
    return optimize(donate(compiled.program, compiled.donated))


def stages(program):
    return [stage for kernel in statements(program, FusedKernel) for stage in kernel.stages]


def loop(limit, body, *starts, go=True):
    """Stage `body(index, *carries) -> carries`; with no `limit`, it returns whether to go on first."""
    staging = active.tracer

    def trip(*args):
        results = body(*map(Symbolic, args))
        return [staging.lift(x) for x in (results if limit is None else (True, *results))]

    count, go, *starts = (staging.lift(x) for x in (MAX_INT if limit is None else limit, go, *starts))
    return tuple(map(Symbolic, staging.loop(count, go, starts, trip)))


def branch(condition, then, otherwise):
    staging = active.tracer
    arms = [lambda arm=arm: [staging.lift(x) for x in arm()] for arm in (then, otherwise)]
    return tuple(map(Symbolic, staging.branch(staging.lift(condition), *arms)))


def outcome(executable, args):
    try:
        return executable.run(*args)
    except Exception as error:
        return error


def assert_same(found, expected, rtol):
    assert type(found) is type(expected)
    if expected is None:
        return
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "fc":
        return np.testing.assert_array_equal(found, expected)
    tolerance = rtol * np.finfo(expected.dtype).eps
    scale = np.max(np.abs(expected), initial=0, where=np.isfinite(expected)) if rtol > 16 else 0
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale + np.finfo(expected.dtype).tiny)


def assert_agree(program, *calls, rtol=64, same_message=True):
    """`rtol` counts machine epsilons. Gives the native executable."""
    ours, reference = (compile_program(program, backend) for backend in ("native", "numpy"))
    for args in calls:
        before = [np.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        found, expected = outcome(ours, args), outcome(reference, args)
        if isinstance(found, Exception) or isinstance(expected, Exception):
            assert type(found) is type(expected), (found, expected)
            assert not same_message or str(found) == str(expected)
            continue
        for output, a, b in zip(program.outputs, found, expected, strict=True):
            for pair in zip(a, b, strict=True) if output.type.kind is Kind.LIST else [(a, b)]:
                assert_same(*pair, rtol)
        arrays = [x for x in (*found, *args) if isinstance(x, np.ndarray)]
        assert not any(np.shares_memory(a, b) for a in found if isinstance(a, np.ndarray) for b in arrays if a is not b)
        for arg, old in zip(args, before, strict=True):
            assert not isinstance(arg, np.ndarray) or arg.tobytes() == old.tobytes()
    return ours


def check(fn, *args, others=(), **options):
    """With fixed sizes, and then with run-time ones, which also get the `others` as arguments."""
    assert_agree(program_of(fn, *args, run_time_sizes=True), args, *others, **options)
    return assert_agree(program_of(fn, *args), args, **options)
