"""Ways to run a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir import Program

BACKENDS = ("native", "numpy")


@dataclass(frozen=True)
class Executable:
    """A program that is ready to run, from any thread and again from within its own host calls.

    `run(*inputs)` takes one object for each input, of the kind, dtype and sizes that its descriptor gives; arrays
    may have any strides, and are read where they lie. It returns a tuple with one object for each output. Each
    array among them, the items of tensor arrays included, is writable and shares memory with nothing else.
    Only an input that `passes/donation.py` has donated is written to, and its output is that same memory.
    A tensor array is any sequence. An error has NumPy's type, and the failing node's line as its traceback.

    `notes` says how it will run, for people. `left_to_numpy` names the ops that native code calls back for.
    """

    run: Callable[..., tuple[Any, ...]]
    notes: tuple[str, ...] = ()
    left_to_numpy: tuple[str, ...] = ()


def compile_program(program: Program, backend: str) -> Executable:
    """`program` has been through `passes.optimize`, and is left as it is."""
    return compiler_for(backend)(program)


def compiler_for(backend: str) -> Callable[[Program], Executable]:
    """Imports the back end, which for the native one loads LLVM."""
    if backend == "numpy":
        from .interpreter import interpret

        return lambda program: Executable(interpret(program))
    from .cpu.adapters.cpython import compile_native

    return compile_native
