"""Strings that hold run-time values, as an f-string makes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tostatic_runtime.errors import HostCallCure, RunTimeValueError
from tostatic_runtime.ir import Tracking
from tostatic_runtime.ops.primitives.conversion import detach
from tostatic_runtime.ops.primitives.effects import Template, render

from .arrays import Traced, handle
from .constants import constant, require_constant
from .trace import current
from .values import next_serial


class Deferred(NamedTuple):
    """A lazy operand of a `Text`: `make(*args)`, called on the host when the text is needed."""

    make: Callable[..., str]
    args: tuple[Any, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Text:
    """A string with run-time fields. It can be printed, raised, returned and concatenated, but not inspected."""

    template: tuple[Any, ...]
    operands: tuple[Any, ...]
    born: int = field(default_factory=next_serial)

    def __str__(self) -> str:
        if not all(isinstance(operand, Traced) for operand in self.operands):
            raise RunTimeValueError(
                "Python needs a string that is made only when the program runs.", HostCallCure("use `ts.host_call`.")
            )
        return text_now(self.template, [require_constant(current(), x.value, "as text") for x in self.operands])

    def __repr__(self) -> str:
        return repr(str(self))

    def __add__(self, other: Any) -> Any:
        return concatenate([self, other]) if isinstance(other, str | Text) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return concatenate([other, self]) if isinstance(other, str) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __lt__(self, other: Any) -> Any:
        return str(self) < other

    def __gt__(self, other: Any) -> Any:
        return str(self) > other

    def __iter__(self) -> Iterator[str]:
        return iter(str(self))

    def __hash__(self) -> int:
        return hash(str(self))


def characters(string: str | Text) -> str:
    """A plain string. `str` would ask a subclass for its text, which for a member of an enum is its name."""
    return str(string) if isinstance(string, Text) else str.__str__(string)


def text_now(template: Template, constants: Sequence[Any]) -> str:
    """Render constants during capture. NumPy's follow its print options, unless a format spec decides."""
    fields = (part for part in template if not isinstance(part, str))
    if any(
        isinstance(constants[k], np.ndarray | np.generic) and (how in ("r", "s", "a") or not spec)
        for k, how, spec in fields
    ):
        current().environment.guard_print_options()
    return render(template, constants)


def concatenate(pieces: Iterable[str | Text]) -> str | Text:
    template: list[Any] = []
    operands: list[Any] = []
    for piece in pieces:
        for part in piece.template if isinstance(piece, Text) else [piece]:
            if not isinstance(part, str):
                template.append((len(operands), *part[1:]))
                operands.append(piece.operands[part[0]])  # type: ignore[union-attr]
            elif template and isinstance(template[-1], str):
                template[-1] += part
            else:
                template.append(part)
    return Text(tuple(template), tuple(operands)) if operands else "".join(template)


def joined(pieces: tuple[Any, ...]) -> Text:
    """`"".join(pieces)`, however many they turn out to be."""
    return Text(((0, "", ""),), (Deferred(str.join, ("", pieces)),))


def pieces_of(string: str | Text) -> list[Any]:
    """The inverse of `joined`: the pieces of a string."""
    pieces: list[Any] = []
    for part in string.template if isinstance(string, Text) else [string]:
        operand = None if isinstance(part, str) else string.operands[part[0]]  # type: ignore[union-attr]
        if (
            isinstance(operand, Deferred)
            and operand.make is str.join
            and part[1:] == ("", "")
            and operand.args[0] == ""
        ):
            pieces += operand.args[1]
        elif part:
            pieces.append(part if operand is None else Text(((0, *part[1:]),), (operand,)))
    return pieces


def traced_field(value: Traced, conversion: str, spec: str) -> str | Text:
    """The data of `value` as it is now, formatted when the program runs."""
    template = ((0, conversion, spec),)
    now = detach(value, tracking=Tracking.PLAIN) if value.tracking else handle(value.value)
    known = None if value.ndim else constant(current(), now.value)  # an array follows `np.set_printoptions`
    return Text(template, (now,)) if known is None else text_now(template, [known])
