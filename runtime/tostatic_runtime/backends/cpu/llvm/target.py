"""The CPU that code is generated for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """LLVM's names for a CPU, and the facts that code generators size their loops by."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx2") else 16

    @functools.cached_property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @functools.cached_property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def generic_target() -> Target:
    """The oldest CPU of this machine's architecture: on x86-64, SSE2 with neither AVX nor FMA."""
    return Target(llvm.get_process_triple(), "generic", "")


@functools.cache
def host_target() -> Target:
    """This machine's CPU, or the generic one under `TOSTATIC_CPU=generic`."""
    choice = os.environ.get("TOSTATIC_CPU") or "host"
    if choice == "generic":
        return generic_target()
    if choice != "host":
        raise ValueError(f"TOSTATIC_CPU must be 'host' or 'generic', not {choice!r}")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
