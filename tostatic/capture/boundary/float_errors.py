"""A program does not report floating-point errors, so it refuses to run where NumPy was asked to."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tostatic_runtime.errors import UnsupportedError
from tostatic_runtime.signature.guards import REPORTING_MODES, SILENT_FLOAT_ERRORS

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
