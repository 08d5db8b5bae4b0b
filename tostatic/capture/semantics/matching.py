"""The tests that a `match` statement is rewritten into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..control.branches import as_condition, each_case, if_
from ..state.storage import new
from . import calls

_MATCH_THEMSELVES = (bool, bytes, dict, float, frozenset, int, list, set, str, tuple)


def matched(bound: Any) -> bool:
    return True


@each_case
def is_sequence(subject: Any, count: int, has_star: bool) -> Any:
    if not isinstance(subject, Sequence) or isinstance(subject, str | bytes):
        return False
    length = calls.invoke(len, subject)
    return length >= count if has_star else length == count


@each_case
def has_keys(subject: Any, keys: tuple[Any, ...]) -> bool:
    return isinstance(subject, Mapping) and all(key in subject for key in keys)


def other_items(subject: Mapping[Any, Any], keys: tuple[Any, ...]) -> Any:
    return new({key: value for key, value in subject.items() if key not in keys})


def _attribute(cls: Any, field: int | str) -> str | None:
    """The attribute that a sub-pattern of a class pattern matches. None for the subject itself, as in `case int(n)`."""
    if isinstance(field, str):
        return field
    return (
        None if issubclass(cls, _MATCH_THEMSELVES) and not hasattr(cls, "__match_args__") else cls.__match_args__[field]
    )


@each_case
def has_fields(subject: Any, cls: type, fields: tuple[int | str, ...]) -> Any:
    names = filter(None, (_attribute(cls, field) for field in fields))
    is_instance = as_condition(calls.invoke(isinstance, subject, cls))
    return if_(is_instance, lambda: all(calls.invoke(hasattr, subject, name) for name in names), lambda: False)


def matched_field(subject: Any, cls: type, field: int | str) -> Any:
    name = _attribute(cls, field)
    return subject if name is None else calls.invoke(getattr, subject, name)
