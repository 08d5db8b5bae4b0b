"""A program is a function that returns a status, and a host without Python's C interface can call it."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

import tostatic_runtime.backends
from native.against_interpreter import program_of
from tostatic_runtime.backends.cpu.compiler import compile_for_cpu
from tostatic_runtime.backends.cpu.jit import linking
from tostatic_runtime.backends.cpu.llvm.builder import LLModule
from tostatic_runtime.backends.cpu.runtime import context as fields
from tostatic_runtime.backends.cpu.runtime import core
from tostatic_runtime.backends.cpu.runtime.context import Status
from tostatic_runtime.ops.primitives import shapes

X = np.arange(5.0)
SOURCES = sorted(Path(tostatic_runtime.backends.__file__).parent.glob("[cl]*/**/*.py"))


@pytest.fixture(scope="module")
def call():
    module = LLModule()
    core.define(module)
    assert not [name for name in module.declarations if name.startswith(("Py", "_"))]
    program = program_of(lambda x, i, n: (x[i] * 2, shapes.broadcast(1.0, n)), X, 0, 0)
    code = compile_for_cpu(program, {}, library := linking.load(module))
    entry = code.code.function("entry", ctypes.c_int64, *[ctypes.c_void_p] * 3)

    def call(i, n):
        context, results = np.zeros(1024, np.int64), np.zeros(6, np.int64)
        context[fields.BUDGET] = 2**62
        arguments = np.array([X.ctypes.data, 0, len(X), 8, i, 0, n, 0])
        status = entry(*(words.ctypes.data for words in (context, arguments, results)))
        assert status == context[fields.STATUS]
        return status, context, results, code.linkage, library

    return call


def test_success_fills_the_results(call):
    status, _, results, *_ = call(-2, 3)
    assert (status, results[:1].view(float)[0], results[2 + fields.SHAPE]) == (Status.OK, 6.0, 3)
    assert list((ctypes.c_double * 3).from_address(int(results[2 + fields.DATA]))) == [1, 1, 1]


def test_a_failed_check_fills_the_error_record(call):
    status, context, _, linkage, _ = call(7, 3)
    site, index = (ctypes.c_int64 * 2).from_address(int(context[fields.ERROR_RECORD]))
    assert (status, linkage.failures[site].cause.errors, index) == (Status.CHECK_FAILED, (IndexError,), 7)


def test_a_failed_allocation_is_a_status(call):
    assert call(0, 2**50)[0] == Status.NO_MEMORY


def test_one_module_calls_the_operating_system_from_python_and_one_from_generated_code():
    calls = r"pthread_|sched_|sigaction|madvise|posix_|clock_gettime|import mmap|geteuid|register_at_fork|os\.O_|jmp"
    runtime = Path(tostatic_runtime.__file__).parent.rglob("*.py")
    assert sorted(path.name for path in runtime if re.search(calls, path.read_text())) == ["platform.py", "system.py"]


def test_only_the_adapter_emits_calls_of_python():
    assert {path.parent.name for path in SOURCES if re.search(r'call\(\s*"Py', path.read_text())} == {"cpython"}
