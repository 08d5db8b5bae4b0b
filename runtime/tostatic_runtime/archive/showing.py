"""A saved signature as text for people."""

from __future__ import annotations

from types import SimpleNamespace

from ..ir import Descriptor
from ..signature import Container, Input, Tree
from .model import EVAL, TRAIN, Variant

_WORDS = {"text": "str", "column": "item", "argument": "an argument"}


def show_signature(name: str, variant: Variant) -> str:
    arguments = variant.signature.arguments
    pairs = zip(arguments.detail.keys, arguments.parts, strict=True)
    listed = ", ".join(f"{key}: {show(tree, variant)}" for key, tree in pairs)
    mode = "" if {TRAIN, EVAL}.issubset(variant.modes) else f"  # in {' or '.join(variant.modes)} mode"
    return f"{name}({listed}) -> {show(variant.signature.result, variant)}{mode}"


def show(tree: Tree, variant: Variant) -> str:
    sort, detail = tree.sort, tree.detail
    if sort in ("input", "output"):
        found = variant.signature.inputs[detail] if sort == "input" else _as_input(variant.program.outputs[detail].type)
        return str(found)
    if sort == "constant" or sort in _WORDS:
        return _WORDS.get(sort) or repr(detail)
    if sort == "run":
        return f"{show(tree.parts[0], variant)}, ..."
    shown = [show(part, variant) for part in tree.parts]
    if sort == "container":
        return _show_container(detail, shown)
    return f"{detail[0].name}({', '.join(shown)})" if sort == "view" else " | ".join(shown[1:])


def _show_container(container: Container, items: list[str]) -> str:
    cls = container.cls
    if cls is set:
        return repr(set(container.keys))
    if issubclass(cls, dict | SimpleNamespace):
        return f"{{{', '.join(f'{key!r}: {item}' for key, item in zip(container.keys, items, strict=True))}}}"
    return f"[{', '.join(items)}]" if cls is list else f"{'' if cls is tuple else cls.__name__}({', '.join(items)})"


def _as_input(type: Descriptor) -> Input:
    return Input("", type.kind, type.dtype, tuple(n if isinstance(n, int) else None for n in type.shape), False)
