"""How an executable that fails tells its caller what its last landing pad yielded: on the error itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..ir import Descriptor, Errors, LandingPad, Node
from ..ir.functions import may_reach_pad
from ..ir.op import InternalOp

_ATTRIBUTE = "__tostatic_exit__"


class TakenExit(NamedTuple):
    """`written` has, by position, each input's new value that is still to be stored. `values` are for the `exit`."""

    exit: int | None
    written: dict[int, tuple[Any, Descriptor]]
    values: Sequence[tuple[Any, Descriptor]]


def report_exit(error: BaseException, pad: LandingPad, yielded: Sequence[Any]) -> None:
    """`yielded` must be the caller's to keep, as a program's results are."""
    if pad.has_stores:
        typed = list(zip(yielded, pad.types, strict=True))
        written = dict(zip(pad.written, typed, strict=False))
        vars(error)[_ATTRIBUTE] = TakenExit(pad.exit, written, typed[len(written) :])


def take_exit(error: BaseException) -> TakenExit | None:
    return vars(error).pop(_ATTRIBUTE, None)  # type: ignore[no-any-return]


def pass_on_exit(error: BaseException | None, successor: BaseException) -> None:
    if error is not None and (taken := take_exit(error)):
        vars(successor).setdefault(_ATTRIBUTE, taken)


def _leave(error: BaseException, *yielded: Any, pad: LandingPad) -> NoReturn:
    report_exit(error, pad, yielded)
    raise error


# `leave(error, *yielded, pad=...)`: the end of a pad for the caller, as a kernel.
leave = InternalOp("leave", _leave, lambda *_, pad: (), raises=lambda node: (BaseException,), effect=True, many=True)


def aborting_errors(node: Node) -> Errors:
    """Those errors of a node that no pad is prepared for. They end the call at once."""
    if not may_reach_pad(node):
        return (BaseException,)
    return () if issubclass(MemoryError, node.errors) else (MemoryError,)
