"""A program as a Graphviz graph, with each nested block as a cluster."""

from __future__ import annotations

import importlib.util
import itertools
import re
import shutil
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .graph import Block, Node, Value
from .printer import format_attribute, function_names, is_literal, renumber_sizes, titled_blocks

if TYPE_CHECKING:
    from .program import Program

_STYLE = {"fontname": "Helvetica", "fontsize": "10"}
_LONGEST_LINE = 48
_MOST_IN_A_NOTEBOOK = 500


def draw(program: Program) -> Any:
    """A `graphviz.Source`. Rendering it needs Graphviz's `dot` program."""
    try:
        import graphviz
    except ImportError:
        raise ImportError("drawing needs the graphviz package: pip install graphviz") from None
    nodes = {**_STYLE, "shape": "box", "style": "rounded,filled", "fillcolor": "white", "height": "0.3"}
    graph = graphviz.Digraph(graph_attr={**_STYLE, "labelloc": "t"}, node_attr=nodes, edge_attr=_STYLE)
    drawing = _Drawing()
    drawing.block(graph, program.body, program.name, "return")
    for function, name in function_names(program).items():
        with graph.subgraph(name=f"cluster_{next(drawing.names)}") as cluster:
            drawing.block(cluster, function.body, name, "return")
    for tail, head, style in drawing.edges:  # declared last, since an edge would pull its ends into a cluster
        graph.edge(tail, head, style=style)
    return graphviz.Source(renumber_sizes(graph.source))


def notebook_picture(program: Program) -> str | None:
    """SVG, or None without Graphviz or for a program that it would take long to lay out."""
    if not (importlib.util.find_spec("graphviz") and shutil.which("dot")):
        return None
    is_small = sum(not is_literal(node) for node in program.body.walk()) <= _MOST_IN_A_NOTEBOOK
    return draw(program).pipe("svg", encoding="utf-8") if is_small else None


def _label(lines: Iterable[str]) -> str:
    """Text that Graphviz shows as it is."""
    shortened = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines if line)
    escaped = (re.sub(r"[\x00-\x1f]", " ", line).replace("\\", "\\\\").replace("&", "&amp;") for line in shortened)
    return "\\n".join(escaped) + "\\n"  # with that ending, no label can pass for HTML


class _Drawing:
    def __init__(self) -> None:
        self.names = map("n{}".format, itertools.count())
        self.boxes: dict[Value, str] = {}
        self.edges: list[tuple[str, str, str]] = []

    def box(self, graph: Any, lines: Iterable[str], reads: Iterable[Value] = (), **style: str) -> str:
        name = next(self.names)
        graph.node(name, _label(lines), **style)
        self.edges += [(self.boxes[value], name, "solid") for value in dict.fromkeys(reads) if value in self.boxes]
        return name

    def block(self, graph: Any, block: Block, title: str, ending: str) -> str:
        graph.attr(label=_label([title]))
        for value in block.args:
            self.boxes[value] = self.box(graph, [value.name, str(value.type)], fillcolor="#dbeafe")
        for node in block.nodes:
            if not is_literal(node):
                self.node(graph, node)
        return self.box(graph, [_call(ending, block.yields)], block.yields, fillcolor="#dcfce7")

    def node(self, graph: Any, node: Node) -> None:
        attrs = ", ".join(f"{key}={format_attribute(value)}" for key, value in node.attrs.items())
        lines = [_call(node.op.name, node.inputs), attrs, ", ".join(str(value.type) for value in node.outputs)]
        name = self.box(graph, lines, node.inputs, **({"fillcolor": "#fef3c7"} if node.blocks else {}))
        for title, block in titled_blocks(node):
            title = title if len(node.blocks) > 1 else f"{title} of {node.op.name}"
            with graph.subgraph(name=f"cluster_{next(self.names)}") as cluster:
                cluster.attr(style="rounded", color="#d97706")
                self.edges.append((self.block(cluster, block, title, "yield"), name, "dashed"))
        self.boxes.update(dict.fromkeys(node.outputs, name))


def _call(name: str, operands: Iterable[Value]) -> str:
    """Literal operands are written out, and the rest arrive along edges."""
    shown = [format_attribute(v.constant) if v.producer and is_literal(v.producer) else "·" for v in operands]
    return name if set(shown) <= {"·"} else f"{name}({', '.join(shown)})"
