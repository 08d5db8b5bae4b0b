"""Figures as Markdown, for the terminal and for docs/performance.md."""

import importlib.metadata
import os
import pathlib
import platform
import re
from typing import NamedTuple

DOCS = pathlib.Path(__file__).parent.parent / "docs"
NOT_MEASURED = "-"


class Target(NamedTuple):
    label: str
    found: float
    bound: float
    at_most: bool
    unit: str = "x"

    @property
    def is_met(self):
        return self.found <= self.bound if self.at_most else self.found >= self.bound

    @property
    def row(self):
        bound = f"{'at most' if self.at_most else 'at least'} {self.bound:g}{self.unit}"
        verdict = "met" if self.is_met else "**missed**"
        return {"Figure": self.label, "Measured": number(self.found) + self.unit, "Target": bound, "Verdict": verdict}


def number(x):
    return f"{x:,.0f}" if x >= 100 or isinstance(x, int) else f"{x:.1f}" if x >= 10 else f"{x:.2f}"


def ratio(x):
    return f"{number(x)}x"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{number(seconds * scale)} {unit}"


def megabytes(count):
    return f"{count / 1e6:,.1f} MB"


def table(rows, columns=None):
    """Rows are dicts from a column's title to its text. A column that no row has is left out."""
    present = dict.fromkeys(title for row in rows for title in row)
    titles = [title for title in columns or present if title in present]
    lines = [titles, *([row.get(title, NOT_MEASURED) for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def describe_machine(packages):
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = f"{model[1] if model else platform.processor()} ({platform.machine()}, {os.cpu_count()} cores)"
    return f"{cpu}, {platform.system()}, Python {platform.python_version()}; {versions}."


def publish(sections, targets=()):
    """Put each section between `<!-- name -->` and `<!-- /name -->` in the page, and each target in its row."""
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, section in sections.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = f"{text[: text.index(opening)]}{opening}\n{section}\n{text[text.index(closing) :]}"
    for target in targets:
        start = text.index(f"| {target.label} |")
        end = text.index("\n", start)
        text = f"{text[:start]}| {' | '.join(target.row.values())} |{text[end:]}"
    page.write_text(text)
