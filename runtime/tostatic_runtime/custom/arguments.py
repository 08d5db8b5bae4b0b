"""Flattens the argument slots of a custom op, each of which holds one value, a list of them or None, into operands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

# None for what is absent, a position in the flat sequence, or a tuple of layouts for a list.
Layout = Any


def flatten(slots: Sequence[Any]) -> tuple[Layout, list[Any]]:
    flat: list[Any] = []
    return _place(tuple(slots), flat), flat


def _place(value: Any, flat: list[Any]) -> Layout:
    if value is None:
        return None
    if type(value) in (list, tuple):
        return tuple(_place(member, flat) for member in value)
    flat.append(value)
    return len(flat) - 1


def regroup(layout: Layout, item: Callable[[int], Any]) -> Any:
    """The slot, or list of slots, with `item(position)` in each place."""
    if isinstance(layout, tuple):
        return [regroup(member, item) for member in layout]
    return None if layout is None else item(layout)


def labels(names: Sequence[str], layout: Layout) -> dict[int, str]:
    """What to call each position in a message, such as `xs[2]`."""
    found = {}
    for name, slot in zip(names, layout, strict=True):
        if isinstance(slot, tuple):
            found.update(labels([f"{name}[{k}]" for k in range(len(slot))], slot))
        elif slot is not None:
            found[slot] = name
    return found


def match(op_name: str, names: Sequence[str], layout: Layout, values: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each position of `layout`, with what a kernel gave for it. None for a list stands for a list of Nones."""
    for name, slot, value in zip(names, layout, values, strict=True):
        if isinstance(slot, tuple):
            members = [None] * len(slot) if value is None else value
            if not isinstance(members, list | tuple) or len(members) != len(slot):
                raise ValueError(f"`{op_name}` must give a list of {len(slot)} for `{name}`, not {sketch(value)}")
            yield from match(op_name, [f"{name}[{k}]" for k in range(len(slot))], slot, members)
        elif slot is not None:
            yield slot, value


def sketch(value: Any) -> str:
    kind = type(value).__name__
    return f"a {kind} of {len(value)}" if isinstance(value, list | tuple) else "None" if value is None else f"a {kind}"
