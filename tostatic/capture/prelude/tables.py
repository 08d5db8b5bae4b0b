"""The operations of a dict, on a list of its `(key, value)` rows."""

from __future__ import annotations

from typing import Any

from ..state.values import OMITTED, is_one_object


def find(rows: Any, key: Any) -> int:
    for position, (known, _) in enumerate(rows):
        if is_one_object(known, key) or known == key:
            return position
    return -1


def get(rows: Any, key: Any, default: Any) -> Any:
    position = find(rows, key)
    if position >= 0:
        return rows[position][1]
    if default is OMITTED:
        raise KeyError(key)
    return default


def put(rows: Any, key: Any, value: Any) -> None:
    position = find(rows, key)
    if position >= 0:
        rows[position] = (rows[position][0], value)
    else:
        rows.append((key, value))


def get_or_put(rows: Any, key: Any, default: Any) -> Any:
    return get_or_make(rows, key, lambda: default)


def get_or_make(rows: Any, key: Any, make: Any) -> Any:
    position = find(rows, key)
    if position < 0:
        rows.append((key, make()))
    return rows[position][1]


def take(rows: Any, key: Any, default: Any) -> Any:
    value, position = get(rows, key, default), find(rows, key)
    if position >= 0:
        rows.pop(position)
    return value


def take_end(rows: Any, last: bool) -> Any:
    if len(rows) == 0:
        raise KeyError("dictionary is empty")
    return rows.pop(-1 if last else 0)


def move(rows: Any, key: Any, last: bool) -> None:
    position = find(rows, key)
    if position < 0:
        raise KeyError(key)
    row = rows.pop(position)
    rows.insert(len(rows) if last else 0, row)


def put_all(rows: Any, pairs: Any) -> None:
    for key, value in pairs:
        put(rows, key, value)


def add_all(rows: Any, pairs: Any) -> None:
    for key, count in pairs:
        put(rows, key, get(rows, key, 0) + count)


def as_keys(items: Any) -> list[Any]:
    return [(item, None) for item in items]


def as_counts(items: Any) -> list[Any]:
    return [(item, 1) for item in items]


def column(rows: Any, which: int) -> list[Any]:
    return [row[which] for row in rows]


def members(keys: Any, other: Any, keep: bool) -> list[Any]:
    return [key for key in keys if (key in other) == keep]


def most_common(rows: Any, count: Any) -> Any:
    return sorted(rows, key=lambda row: row[1], reverse=True)[:count]


def combined(left: Any, right: Any, combine: Any) -> list[Any]:
    """The rows of two Counters under one of their operators, which keep only positive counts."""
    rows = [(key, combine(count, get(right, key, 0))) for key, count in left]
    rows += [(key, combine(0, count)) for key, count in right if find(left, key) < 0]
    return [(key, count) for key, count in rows if count > 0]


def remembered(rows: Any, key: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """A call of a memoised function, whose cache is these rows."""
    if (position := find(rows, key)) >= 0:
        return rows[position][1]
    result = function(*args, **kwargs)
    rows.append((key, result))
    return result
