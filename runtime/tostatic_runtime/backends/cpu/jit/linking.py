"""From a module's text to machine code in this process."""

import ctypes
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite.binding as llvm

from .... import system
from ....locking import compiler_lock
from ..llvm.builder import LLModule
from ..llvm.target import Target
from . import object_cache

# The generators emit vector code themselves, so little is left to do but to put variables in registers.
LEAN_PASSES = ("sroa", "simplify_cfg")

# Room for LLVM to work in. Compiling was measured to take about ten times the size of the text.
_SPARE_BYTES, _BYTES_PER_CHARACTER = 2**22, 24

_libraries: dict[Hashable, "Code"] = {}
_unused_engines: list[llvm.ExecutionEngine] = []


class Code:
    """Loaded machine code, which is unmapped when this object dies. `code[name]` is an export's address."""

    def __init__(self, engine: llvm.ExecutionEngine, exports: list[str], from_cache: bool) -> None:
        weakref.finalize(self, _discard, engine).atexit = False
        self.addresses: dict[str, int] = {name: engine.get_global_value_address(name) for name in exports}
        self.from_cache = from_cache

    def __getitem__(self, name: str) -> int:
        return self.addresses[name]

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        """An export as a ctypes function, which releases the GIL and keeps this code alive."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self[name])
        function.code = self
        return function  # type: ignore[no-any-return]


def load(module: LLModule, passes: tuple[str, ...] = LEAN_PASSES) -> Code:
    """Compile a module, or fetch it from the disk cache, and link it.

    `passes` names llvmlite's `add_<name>_pass` methods; "O2" first runs LLVM's whole pipeline, without unrolling.
    """
    text = str(module)
    key = hashlib.sha256(f"{llvm.llvm_version_info} {module.target} {passes}\n{text}".encode()).hexdigest()
    with compiler_lock:
        cached = object_cache.read(key)
        _require_memory(_SPARE_BYTES + (4 * len(cached) if cached else _BYTES_PER_CHARACTER * len(text)))
        code = cached or _compile(text, module.target, passes)
        if not cached:
            object_cache.write(key, code)
        return Code(_link(code, module), module.exports, from_cache=bool(cached))


def library(target: Target, define: Callable[..., None], *options: Hashable) -> Code:
    """What `define(module, *options)` exports, compiled once and kept for the life of the process."""
    key = target, define, options
    with compiler_lock:
        if key not in _libraries:
            module = LLModule(target)
            define(module, *options)
            _libraries[key] = load(module)
        return _libraries[key]


def _discard(engine: llvm.ExecutionEngine) -> None:
    """This runs in any thread. It must neither wait for a compilation nor be inside LLVM when the process forks."""
    _unused_engines.append(engine)
    if compiler_lock.acquire(blocking=False):
        try:
            while _unused_engines:
                _unused_engines.pop().close()
        finally:
            compiler_lock.release()


def _require_memory(size: int) -> None:
    """LLVM aborts the process when an allocation fails, so ask first."""
    if not system.can_allocate(size):
        raise MemoryError(f"compiling this program needs {size >> 20} MB of free memory")


def _compile(text: str, target: Target, passes: tuple[str, ...]) -> bytes:
    machine = _shared_machine(target)
    # A context keeps every type and constant that it has seen, so each compilation has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
        parsed.verify()
        _run_passes(passes, parsed, machine)
        return bytes(machine.emit_object(parsed))


def _run_passes(passes: tuple[str, ...], parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization, options.slp_vectorization, options.loop_unrolling = True, False, False
    builder = llvm.create_pass_builder(machine, options)
    manager = builder.getModulePassManager() if "O2" in passes else llvm.create_new_module_pass_manager()
    for name in passes:
        if name != "O2":
            getattr(manager, f"add_{name}_pass")()
    manager.run(parsed, builder)
    # llvmlite's own `close` reaches a base class that frees nothing.
    llvm.NewPassManager._dispose(manager)
    manager.detach()


def _link(code: bytes, module: LLModule) -> llvm.ExecutionEngine:
    # llvmlite's own memory manager keeps code and constants together, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(module.target), use_lmm=True)
    for name, address in module.imports.items():
        llvm.add_symbol(name, address)
    for name in module.declarations:
        # LLVM would abort the process.
        if name not in module and not name.startswith("llvm.") and not llvm.address_of_symbol(name):
            raise RuntimeError(f"generated code needs the symbol {name!r}, which this process lacks")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    return engine  # Asking it for an address finishes the linking.


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(target.triple)
    # A JIT's default, the large code model, spends an x86 instruction and a register on every constant.
    model = {"reloc": "pic", "codemodel": "small"} if target.is_x86 else {}
    return architecture.create_target_machine(target.cpu, target.features, opt=2, **model)


_shared_machine = functools.cache(_machine)  # An engine owns its machine, so only compilation can share one.
