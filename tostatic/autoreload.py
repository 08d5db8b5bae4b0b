"""Lets IPython's `%autoreload` update a converted function that was imported by name, as it does a plain one."""

from __future__ import annotations

import sys
from typing import Any


def register_with_autoreload() -> None:
    """Called as each function is converted, which a reload does before it updates the old objects."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is not None and (_are_converted, _update) not in rules:
        rules.append((_are_converted, _update))


def _are_converted(old: Any, new: Any) -> bool:
    from .static_function import StaticFunction

    return isinstance(old, StaticFunction) and isinstance(new, StaticFunction)


def _update(old: Any, new: Any) -> None:
    """A Layer that was converted holds the plain function, so that is updated too."""
    sys.modules["IPython.extensions.autoreload"].update_generic(old.__wrapped__, new.__wrapped__)
    vars(old).clear()
    vars(old).update(vars(new))
