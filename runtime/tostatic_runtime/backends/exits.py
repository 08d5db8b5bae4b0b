"""How an executable that fails tells its caller what its last landing pad yielded: on the error itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..ir import Descriptor, LandingPad

_ATTRIBUTE = "__tostatic_exit__"


class TakenExit(NamedTuple):
    """`written` has, by position, each input's new value that is still to be stored. `values` are for the `exit`."""

    exit: int | None
    written: dict[int, tuple[Any, Descriptor]]
    values: Sequence[tuple[Any, Descriptor]]


def report_exit(error: BaseException, pad: LandingPad, yielded: Sequence[Any]) -> None:
    """`yielded` must be the caller's to keep, as a program's results are."""
    if pad.exit is not None or pad.written:
        typed = list(zip(yielded, (value.type for value in pad.body.yields), strict=True))
        written = dict(zip(pad.written, typed, strict=False))
        vars(error)[_ATTRIBUTE] = TakenExit(pad.exit, written, typed[len(written) :])


def take_exit(error: BaseException) -> TakenExit | None:
    return vars(error).pop(_ATTRIBUTE, None)  # type: ignore[no-any-return]
