"""The report that `.explain()` gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tostatic_runtime.execute import Compiled

if TYPE_CHECKING:
    from .capture.entry import Capture


def explain(name: str, captures: Sequence[tuple[Capture, str]]) -> str:
    lines = [f"{name}: {len(captures)} program{'s' * (len(captures) != 1)}"]
    for number, (found, reason) in enumerate(captures, start=1):
        guards = dict.fromkeys(guard.description for guard in found.signature.guards)
        lines += ["", f"Program {number}, captured because {reason}.", *_section("Guards", guards)]
        parts = found.compiled.differentiated(found.needs_gradient) if any(found.needs_gradient) else None
        programs = {"Kernels": found.compiled}
        if parts:
            programs = {"Forward": parts.forward, "Backward": parts.backward(parts.split.from_outputs)}
        if notes := [*found.gradient_notes, *(parts.split.notes if parts else ())]:
            lines += _section("Memory of gradients", notes)
        lines += _how_they_run(programs)
    return "\n".join(lines)


def _how_they_run(programs: dict[str, Compiled]) -> Iterator[str]:
    for title, compiled in programs.items():
        yield from _section(title, compiled.executable.notes or ["every op runs its NumPy kernel"])
    if all(compiled.backend == "native" and not compiled.uses_devices for compiled in programs.values()):
        left = dict.fromkeys(op for compiled in programs.values() for op in compiled.executable.left_to_numpy)
        yield f"  Ops left to NumPy: {', '.join(left) or 'none'}"


def _section(title: str, lines: Iterable[str]) -> list[str]:
    return [f"  {title}:", *(f"    {line}" for line in lines)]
