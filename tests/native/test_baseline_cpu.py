"""Whole programs for x86-64 CPUs older than this one give NumPy's answers, with no instruction that those lack."""

import dataclasses
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import tostatic as ts
from tostatic_runtime.backends.cpu.llvm import builder
from tostatic_runtime.backends.cpu.llvm.target import generic_target, host_target

pytestmark = pytest.mark.skipif(not host_target().has("avx2"), reason="there must be something to switch off")

# Each with the instructions that it lacks. Those of AVX and later all start with "v".
OLD_CPUS = {
    "SSE2": (generic_target(), r"v\w+|round[ps][sd]|blendv\w+|popcnt\w*"),
    "AVX": (dataclasses.replace(generic_target(), features="+avx"), r"vfn?m(?:add|sub)\w+|vp?gather\w+|vpbroadcast\w"),
}


def maths(x):
    smooth = np.exp(x) + np.log1p(x * x) + np.tanh(x) + np.sin(x) * np.abs(x) ** 1.5
    return smooth, np.floor(x), np.rint(x), x % 0.75, np.where(x > 0, x, 0).astype(np.int8)


def reductions(x):
    return x.sum(), x.sum(0), x.max(1), x.argmin(1), x[:, ::2].var(1), x[0, x.argmax(1)], (x > 0).sum()


def products(x):
    return x @ x.T, x.T @ x, x @ x[0]


@pytest.fixture
def assembly(monkeypatch, tmp_path):
    """The listing of each module that LLVM compiles, from an empty cache."""
    listings, emit_object = [], llvm.TargetMachine.emit_object

    def emit_both(machine, module):
        listings.append(machine.emit_assembly(module.clone()))
        return emit_object(machine, module)

    ts.to_static(products)(np.ones((3, 3)))  # compiles what all programs of this process share, for this CPU
    monkeypatch.setenv("TOSTATIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", emit_both)
    return listings


def instructions(pattern, listings):
    return set(re.findall(rf"(?m)^\t({pattern})\t", "".join(listings)))


@pytest.mark.parametrize("fn", [maths, reductions, products])
@pytest.mark.parametrize(("cpu", "dtype"), [("SSE2", "float32"), ("SSE2", "float64"), ("AVX", "float32")])
def test_answers_with_every_length_of_tail(fn, cpu, dtype, assembly, monkeypatch):
    target, lacking = OLD_CPUS[cpu]
    monkeypatch.setattr(builder, "host_target", lambda: target)
    static, rng = ts.to_static(fn, input_spec=[ts.InputSpec([None, None], dtype)]), np.random.default_rng(0)
    for n in [*range(1, 18), 131]:
        ts.testing.assert_static_matches_eager(static, rng.normal(size=(n + 2, n)).astype(dtype), gradients=False)
    assert assembly and not instructions(lacking, assembly)


def test_the_disk_cache_tells_cpus_apart(assembly, monkeypatch):
    def compiled_for(target):
        monkeypatch.setattr(builder, "host_target", lambda: target)
        assembly.clear()
        assert ts.to_static(lambda x: x * x + 1)(np.full(9, 3.0)).tolist() == [10.0] * 9
        return list(assembly)

    old, lacking = OLD_CPUS["SSE2"]
    assert instructions(lacking, compiled_for(host_target()))
    assert (for_old := compiled_for(old)) and not instructions(lacking, for_old)
    assert compiled_for(host_target()) == compiled_for(old) == []


def test_the_environment_chooses_the_cpu(monkeypatch):
    monkeypatch.setenv("TOSTATIC_CPU", "generic")
    assert host_target.__wrapped__() == generic_target()
    monkeypatch.setenv("TOSTATIC_CPU", "sse2")
    with pytest.raises(ValueError, match="TOSTATIC_CPU must be 'host' or 'generic'"):
        host_target.__wrapped__()
