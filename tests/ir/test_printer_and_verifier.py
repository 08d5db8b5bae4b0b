"""A program as text, and the faults that the verifier finds in one."""

import re

import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime import ir, passes


def settle(x):
    while x.sum() > 1:
        x = x / 2 if x[0] > 0 else np.tanh(x)
    return x


def captured():
    static = ts.to_static(settle, input_spec=[ts.InputSpec([None])], backend="numpy")
    static(np.ones(3, np.float32))
    return static.programs[0].clone()


def first(program, name):
    return next(node for node in program.body.walk() if node.op.name == name)


def test_text_shows_types_blocks_and_lines():
    text = str(captured())
    assert text.startswith("program settle(%x: f32[s0]) {")
    assert re.search(r"(?s)while\(.*\n    body\(.*if\(.*\n        then \{.*divide.*else \{.*tanh", text)
    assert re.search(rf"tanh\(.*# test_printer_and_verifier.py:{settle.__code__.co_firstlineno + 2}\n", text)


def test_text_is_repeatable_and_defines_each_name_once():
    text = str(captured())
    defined = re.findall(r"(%[\w.]+):", text)
    assert text == str(captured())
    assert len(defined) == len(set(defined)) and set(re.findall(r"%[\w.]+", text)) == set(defined)


FAULTS = {
    "yields a value that is not in scope": lambda p: p.outputs.append(first(p, "tanh").output),
    "`tanh`.*not in scope": lambda p: first(p, "tanh").inputs.__setitem__(0, first(p, "divide").output),
    "redefines": lambda p: p.body.nodes.append(p.body.nodes[0]),
    "`if`.*cannot take": lambda p: first(p, "if").inputs.__setitem__(0, p.inputs[0]),
    "`if`.*gives": lambda p: first(p, "if").blocks[0].yields.pop(),
    "`while`.*gives": lambda p: first(p, "while").blocks[0].yields.pop(),
    "`while`.*cannot take": lambda p: first(p, "while").inputs.__setitem__(0, p.inputs[0]),
    r"`tanh`.*where \(f64\[3\]\)": lambda p: setattr(first(p, "tanh").output, "type", ir.array(ir.FLOAT, (3,))),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_verifier_finds(complaint):
    program = captured()
    ir.verify(program)
    FAULTS[complaint](program)
    with pytest.raises(ir.MalformedProgram, match=complaint):
        ir.verify(program)


def test_a_faulty_pass_is_named(monkeypatch):
    def careless(block):
        block.nodes.reverse()

    monkeypatch.setattr(passes, "PASSES", (careless,))
    with pytest.raises(ir.MalformedProgram, match="after careless"):
        passes.optimize(captured())
