"""Writes the Python statements that build what templates describe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tostatic_runtime.ir import Attrs, Op, Value
from tostatic_runtime.ops.conversion import detach
from tostatic_runtime.ops.effects import render

from .guards import Code, Path
from .results import Template


def _floats_if_empty(array: Any) -> Any:
    return array if array.size else array.astype(np.float64)


def _view(op: Op, attrs: Attrs, base: Any, *operands: Any) -> Any:
    return base.detach() if op is detach else op(base, *operands, **attrs)


class Renderer:
    """Writes the statements that build templates. `values` are the IR values that they need, as `o0`, `o1`, ..."""

    def __init__(self, code: Code, outer: Callable[[Path], str] = lambda path: path.variable) -> None:
        self.code, self.outer = code, outer
        self.values: list[Value] = []
        self._names: dict[Template, str] = {}
        self._row: dict[Value, str] = {}

    def value(self, value: Value) -> str:
        """Each mention is an output of its own, so that two arrays that are equal are still two."""
        self.values.append(value)
        return f"o{len(self.values) - 1}"

    def render(self, template: Template) -> str:
        if self._row and self._varies(template):
            return self._expression(template)
        if template not in self._names:
            expression = self._expression(template)
            self._names[template] = (
                expression if template.sort == "run" or expression.isidentifier() else self.code.assign(expression)
            )
        return self._names[template]

    def _varies(self, template: Template) -> bool:
        """Whether each item of the run that is being rendered has its own."""
        if template.sort == "value":
            return template.detail in self._row
        return any(map(self._varies, template.parts))

    def _expression(self, template: Template) -> str:
        code, sort, detail = self.code, template.sort, template.detail
        if sort == "value":
            name = self._row.get(detail) or self.value(detail)
            return code.call(_floats_if_empty, name) if template.floats_if_empty else name
        if sort in ("constant", "outer"):
            return code.constant(detail) if sort == "constant" else self.outer(detail)
        if sort == "run":
            return self._run(template)
        parts = list(map(self.render, template.parts))
        listed = f"({''.join(f'{part}, ' for part in parts)})"
        if sort == "form":
            return {tuple: listed, list: f"[{listed[1:-1]}]"}.get(detail.cls) or code.call(detail.make, listed)
        if sort == "choice":
            return f"{listed}[{parts[0]} + 1]"
        if sort == "text":
            return code.call(render, code.constant(detail), listed)
        return code.call(detail, *parts) if sort == "call" else code.call(_view, *map(code.constant, detail), *parts)

    def _run(self, template: Template) -> str:
        item, length, *columns = template.parts
        sources = [f"range({self.render(length)})", *map(self.render, columns)]
        outer, names = self._row, [f"item{len(self._row) + k}" for k in range(len(columns))]
        self._row = outer | dict(zip(template.detail, names, strict=True))
        expression, self._row = self.render(item), outer
        return f"*[{expression} for {', '.join(['_', *names])}, in zip({', '.join(sources)})]"
