"""The loop IR's verifier finds each kind of fault, and its printer shows each kind of statement."""

import numpy as np
import pytest

import tostatic as ts
from native.against_interpreter import branch, loop, program_of
from tostatic_runtime.backends.cpu.compiler import Cpu
from tostatic_runtime.backends.loops import lower
from tostatic_runtime.backends.loops.bufferize import bufferize
from tostatic_runtime.backends.loops.ir.expressions import immediate
from tostatic_runtime.backends.loops.ir.printer import show_procedure
from tostatic_runtime.backends.loops.ir.statements import Allocate, Conditional, For, Free, Let, Retain, Stage
from tostatic_runtime.backends.loops.ir.verifier import verify_procedure
from tostatic_runtime.backends.loops.schedule import unwind
from tostatic_runtime.ir import MalformedProgram
from tostatic_runtime.ops.primitives.indexing import update


def example(x):
    def step(i, y):
        return branch(y.sum() > 1, lambda: [y / 2], lambda: [update(y, 0.0, key=(0, 0))])

    return loop(3, step, x @ x[0][:, None] * np.arange(4.0))


def first(body, kind):
    return next((inner, x) for inner in body.walk_bodies() for x in inner.statements if isinstance(x, kind))


def remove(kind):
    def edit(body):
        inner, statement = first(body, kind)
        inner.statements.remove(statement)

    return edit


def insert_after(kind, make):
    def edit(body):
        inner, statement = first(body, kind)
        inner.statements.insert(inner.statements.index(statement) + 1, make(statement))

    return edit


def free_at_once(body):
    inner, allocation = first(body, Allocate)
    inner.statements.insert(inner.statements.index(allocation) + 1, Free(allocation.buffer))


def write_to_argument(body):
    _, stage = first(body, Stage)
    stage.output = body.arguments[0].buffer


def keep_in_one_arm(body):
    _, conditional = first(body, Conditional)
    conditional.then.statements.insert(0, Retain(first(body, For)[1].body.arguments[1].buffer))


FAULTS = {
    "is not defined": remove(Allocate),
    "is never freed": insert_after(Allocate, lambda allocation: Retain(allocation.buffer)),
    "is used after its end": free_at_once,
    "is defined twice": insert_after(Let, lambda let: Let(let.result, immediate(0, let.result.dtype))),
    "is borrowed": write_to_argument,
    "leave different references": keep_in_one_arm,
    "values are given for": lambda body: first(body, For)[1].body.yields.append(immediate(0, np.dtype(int))),
    "another dtype": lambda body: setattr(first(body, Let)[1], "value", immediate(0, np.dtype("i2"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_finds(fault):
    (procedure,) = bufferize(program_of(example, np.ones((4, 4))), Cpu(), {})
    verify_procedure(procedure)
    FAULTS[fault](procedure.body)
    with pytest.raises(MalformedProgram, match=fault):
        verify_procedure(procedure, after="an edit")


@pytest.mark.parametrize("times, fault", [(0, "leaves the wrong references"), (2, "no reference left")])
def test_the_verifier_finds_a_failure_that_leaks_or_frees_twice(times, fault, monkeypatch):
    @ts.to_static(backend="numpy")
    def guarded(x, i):
        try:
            return np.cumsum(x)[i]
        except IndexError:
            return x[0]

    guarded(np.ones(100_000), np.int64(1))
    lower(guarded.programs[0].clone(), Cpu())
    beyond = unwind._Unwinder._beyond
    monkeypatch.setattr(unwind._Unwinder, "_beyond", lambda *args: beyond(*args) * times)
    with pytest.raises(MalformedProgram, match=fault):
        lower(guarded.programs[0].clone(), Cpu())


def test_the_printer_shows_a_scheduled_procedure():
    (procedure,) = lower(program_of(lambda x: np.sqrt(x[1:] + x[:-1]).sum(), np.ones(9)), Cpu())
    assert show_procedure(procedure).splitlines()[1:] == [
        "  check equal(v0, 9) else ValueError(v0)",
        "  b2: f64[] = allocate on stack",
        "  kernel rows=8:",
        "    for i0 < 8:",
        "      b2[0] <-add sqrt(add(b1[1+i0], b1[i0]))",
        "  v3: f64 = b2[0]",
        "  return v3",
    ]
