"""A program does not report floating-point errors, so it refuses to run where NumPy was asked to. A host call does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.signature.guards import REPORTING_MODES, SILENT_FLOAT_ERRORS

from ..state.trace import current
from .guards import Guards


def refuse_reporting(modes: Iterable[object]) -> None:
    """`modes` are the values of `np.errstate`'s arguments."""
    if not REPORTING_MODES.isdisjoint(map(str, modes)):
        raise UnsupportedError(
            "A program does not report floating-point errors, as `np.errstate` or `np.seterr` asks here.",
            "test the result with `np.isfinite`.",
        )


def guard_error_state(guards: Guards) -> None:
    refuse_reporting(np.geterr().values())
    guards.require(SILENT_FLOAT_ERRORS, says="floating-point errors do not raise")


@contextlib.contextmanager
def entered_errstate(manager: np.errstate) -> Iterator[None]:
    """Enter it during capture, and note its modes for the host calls inside."""
    with np.errstate(all="print"), manager:  # a mode that it cannot have, which shows those that it leaves alone
        own: dict[str, Any] = {error: mode for error, mode in np.geterr().items() if mode != "print"}
    trace, before = current(), current().float_modes
    trace.float_modes = before | own
    try:
        with np.errstate(**own):
            yield
    finally:
        trace.float_modes = before


def in_float_modes(run: Callable[..., Any]) -> Callable[..., Any]:
    """The function of a host node, under the `np.errstate` blocks that are open."""
    return np.errstate(**modes)(run) if (modes := current().float_modes) else run
