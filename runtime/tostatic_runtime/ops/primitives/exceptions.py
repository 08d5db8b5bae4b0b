"""Ops on an error that a landing pad has been given."""

from __future__ import annotations

from typing import Any, NoReturn

from ...errors import UnsupportedError, takes
from ...ir import BOOL, OBJECT, Builder, Op, Schema, Value, weak
from ...ir.schema import each
from .effects import check, is_error_class


def _is_instance(error: BaseException, *, classes: tuple[type[BaseException], ...]) -> bool:
    return takes(classes, type(error))


def _reraise(error: Any, *, classes: Any) -> NoReturn:
    raise error


_CLASSES = {"classes": each(is_error_class)}

# Whether `except classes` takes it.
error_matches = Op("error_matches", _is_instance, lambda error, classes: weak(BOOL), schema=Schema("o", _CLASSES))

# Raises it again, with its traceback. It is known to be of one of the `classes`.
reraise = Op(
    "reraise",
    _reraise,
    lambda error, classes: (),
    raises=lambda node: node.attrs["classes"],
    effect=True,
    many=True,
    schema=Schema("o", _CLASSES),
)

# A placeholder, for a path on which there was no error.
no_error = Op("no_error", lambda: None, lambda: OBJECT, schema=Schema(""))


def refuse_failed_call(builder: Builder, why: str, error: Value | None = None) -> None:
    """Stage an `UnsupportedError` in the place of a call's own `error`, where what is then due cannot be done.

    `why` goes on from "This call has failed, and".
    """
    shown = () if error is None else (" (", (0, "class", ""), ": ", (0, "s", ""), ")")
    attrs = {"error": UnsupportedError, "message": ("This call has failed", *shown, f", and {why}")}
    builder.emit(check, [builder.const(False), *([] if error is None else [error])], attrs)
