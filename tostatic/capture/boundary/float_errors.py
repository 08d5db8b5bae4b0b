"""A program does not report floating-point errors, so it refuses to run where NumPy was asked to."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable

import numpy as np

from tostatic_runtime.errors import UnsupportedError

from .guards import Guards

_REPORTING = frozenset(["raise", "call", "print", "log"])


def refuse_reporting(modes: Iterable[object]) -> None:
    """`modes` are the values of `np.errstate`'s arguments."""
    if not _REPORTING.isdisjoint(map(str, modes)):
        raise UnsupportedError(
            "A program does not report floating-point errors, as `np.errstate` or `np.seterr` asks here.",
            "test the result with `np.isfinite`.",
        )


def guard_error_state(guards: Guards) -> None:
    """NumPy's default is told at a glance; any other setting is looked into."""
    refuse_reporting(np.geterr().values())
    changed = contextvars.Context()
    changed.run(np.seterr, all="ignore")
    (settings,) = changed  # the variable that NumPy keeps them in
    is_default = f"{guards.call(settings.get)} is {guards.constant(contextvars.Context().run(settings.get))}"
    guards.require(f"{is_default} or {guards.call(_is_silent)}", "floating-point errors do not raise")


def _is_silent() -> bool:
    return _REPORTING.isdisjoint(np.geterr().values())
