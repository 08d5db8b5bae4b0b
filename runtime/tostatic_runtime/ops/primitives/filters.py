"""The warning filters that converted code has set round an op that warns, as an attribute of that op.

A filter is the arguments of `warnings.filterwarnings`, with its category by dotted name. The first has precedence.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from ...ir import Attrs, active
from ...ir.schema import each, is_count, is_text, one_of, row

Filters = tuple[tuple[str, str, str, str, int], ...]
_ACTIONS = one_of("ignore", "always", "all", "default", "module", "once")
FILTERS = {"filters": each(row(_ACTIONS, is_text, is_text, is_text, is_count))}


def installed_filters() -> Filters:
    """Those that the `warnings` module has now."""
    return tuple(
        (action, getattr(message, "pattern", ""), _dotted(category), getattr(module, "pattern", ""), line)
        for action, message, category, module, line in warnings.filters
    )


def traced_filters() -> Attrs:
    """The attribute for an op that is called now, if it needs one."""
    filters = active.tracer.warning_filters() if active.tracer else ()
    return {"filters": filters} if filters else {}


def applied(filters: Filters) -> contextlib.AbstractContextManager[None]:
    return _applying(filters) if filters else contextlib.nullcontext()


@contextlib.contextmanager
def _applying(filters: Filters) -> Iterator[None]:
    categories = {_dotted(category): category for category in _with_subclasses(Warning)}
    with warnings.catch_warnings():
        for action, message, category, module, line in reversed(filters):
            if category in categories:  # or else its module is not loaded, and nothing gives it
                warnings.filterwarnings(action, message, categories[category], module, line)  # type: ignore[arg-type]
        yield


def _with_subclasses(cls: type[Warning]) -> list[type[Warning]]:
    return [cls, *(found for subclass in cls.__subclasses__() for found in _with_subclasses(subclass))]


def _dotted(category: Any) -> str:
    return f"{category.__module__}.{category.__qualname__}"
