"""`warnings.warn`, and the filters that converted code sets around it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tostatic_runtime.errors import UnsupportedError

from ..boundary.host import call_on_host
from ..semantics.replacements import replaces
from ..state.trace import current

Filter = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]


def _refuse(what: str) -> NoReturn:
    cause = f"A program does not warn of floating-point errors, so it cannot {what}."
    raise UnsupportedError(cause, "test the result with `np.isfinite`, or do this outside the converted function.")


class _WarningScope:
    """Stands for `warnings.catch_warnings`. Its filters hold while tracing, and for each `warn` inside it."""

    def __init__(self, *, record: bool = False, module: Any = None, action: Any = None, **options: Any) -> None:
        if record or module:
            _refuse("record warnings")
        _require_silent(action)
        self.action, self.options, self.real = action, options, warnings.catch_warnings()
        self.filters: list[Filter] = []

    def __enter__(self) -> None:
        self.scope = current().scope()
        self.real.__enter__()
        current().warning_scopes.append(self)
        if self.action:
            _filter(warnings.simplefilter, self.action, **self.options)

    def __exit__(self, *error: Any) -> None:
        current().warning_scopes.remove(self)
        self.real.__exit__(*error)


def _require_silent(action: Any = None, *_: Any) -> None:
    if action == "error":
        _refuse("turn warnings into errors")


def _filter(change: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    _require_silent(kwargs.get("action"))
    _require_silent(*args)
    trace = current()
    if not trace.warning_scopes:
        call_on_host(change, args, kwargs)
    elif trace.warning_scopes[-1].scope != trace.scope():
        raise UnsupportedError("A filter of warnings is set on some paths only.", "set it first in its `with` block.")
    else:
        change(*args, **kwargs)
        trace.warning_scopes[-1].filters.append((change, args, kwargs))


def stage_warning(*args: Any, **kwargs: Any) -> None:
    filters = [each for scope in current().warning_scopes for each in scope.filters]
    call_on_host(_warn_under, (filters, *args), kwargs) if filters else call_on_host(warnings.warn, args, kwargs)


def _warn_under(filters: Sequence[Filter], /, *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        for change, positional, named in filters:
            change(*positional, **named)
        warnings.warn(*args, **kwargs)  # noqa: B028


replaces(warnings.catch_warnings)(_WarningScope)
replaces(warnings.warn)(stage_warning)
for _change in (warnings.simplefilter, warnings.filterwarnings, warnings.resetwarnings):
    replaces(_change)(functools.partial(_filter, _change))
