"""Ops that are seen from outside the program.

A template is a tuple of strings and `(operand number, conversion, format spec)` fields, as in an f-string.
The conversion "%" makes the spec a printf-style one, and "class" gives the name of the operand's class.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ...errors import GradientError
from ...ir import Block, Builder, ComplexRule, Descriptor, Flow, Node, Op, Program, RegionView, Schema, Value, rename
from ...ir.op import structural
from ...ir.regions import Execution
from ...ir.schema import Operands, each, is_flag, is_operand, is_text, one_of, row

Template = tuple[str | tuple[int, str, str], ...]
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"": lambda x: x, "s": str, "r": repr, "a": ascii}
_CONVERSIONS["class"] = lambda x: type(x).__name__
_is_field = row(is_operand, one_of(*_CONVERSIONS, "%"), is_text)
is_text_template = each(lambda part, operands: isinstance(part, str) or _is_field(part, operands))


def render(template: Template, operands: Sequence[Any]) -> str:
    return "".join(part if isinstance(part, str) else formatted(operands[part[0]], *part[1:]) for part in template)


def formatted(value: Any, conversion: str, spec: str) -> str:
    return spec % (value,) if conversion == "%" else format(_CONVERSIONS[conversion](value), spec)


def _print(*operands: Any, template: Template, stream: str, flush: bool) -> tuple[()]:
    print(render(template, operands), end="", file=sys.stderr if stream == "stderr" else sys.stdout, flush=flush)
    return ()


print_ = Op(
    "print",
    _print,
    lambda *_, **__: (),
    effect=True,
    many=True,
    schema=Schema(".*", {"template": is_text_template, "stream": one_of("stdout", "stderr"), "flush": is_flag}),
)


def _check(holds: Any, *operands: Any, error: type[BaseException], message: Template | None) -> tuple[()]:
    if holds:
        return ()
    args = () if message is None else (render(message, operands),)
    if error.__module__ == "builtins":
        raise error(*args)
    raise error.__new__(error, *args)  # its own __init__ ran while tracing, and made the message


def is_error_class(error: Any, _: Operands) -> bool:
    return isinstance(error, type) and issubclass(error, BaseException)


def _is_message(message: Any, operands: Operands) -> bool:
    return message is None or is_text_template(message, operands[1:])


# Raises unless its first operand holds. With a constant False it is a `raise` statement.
check = Op(
    "check",
    _check,
    lambda *_, **__: (),
    raises=lambda node: (node.attrs["error"],),
    many=True,
    schema=Schema("b.*", {"error": is_error_class, "message": _is_message}),
)


def message_text(node: Node) -> str:
    """The message of a `check`, with `{}` for each run-time value."""
    return "".join(part if isinstance(part, str) else "{}" for part in node.attrs["message"] or ())


def error_text(node: Node) -> str:
    """What a `check` raises."""
    message = message_text(node)
    return f"{node.attrs['error'].__name__}{': ' if message else ''}{message}"


def certain_failure(program: Program) -> Node | None:
    """A `raise` that every call reaches."""
    return next((node for node in program.body.nodes if node.op is check and node.inputs[0].constant is False), None)


def _infer_host(*operands: Descriptor, fn: Any, returns: tuple[Descriptor, ...]) -> list[Descriptor]:
    return [type.with_symbols() for type in returns]


def _no_gradient(*_: Any, fn: Any, returns: Any) -> NoReturn:
    raise GradientError(
        f"`{fn.__name__}` runs on the host, which gives it no gradient.",
        "give it one with `ts.custom_op`, or apply `ts.stop_gradient` to its result if it needs none.",
    )


# Any Python. `fn` returns a tuple that it has checked against `returns`, where RAGGED stands for any size.
host = Op(
    "host",
    lambda *operands, fn, returns: fn(*operands),
    _infer_host,
    _no_gradient,
    on_complex=ComplexRule.ADJOINT,
    raises=lambda node: (BaseException,),
    effect=True,
    many=True,
)


class HookView(RegionView):
    """The block of a `hook` maps the gradient of its operand to the one to use instead. It does nothing forwards."""

    __slots__ = ()
    titles = ("body",)

    @property
    def operand(self) -> Value:
        return self.node.inputs[0]

    @property
    def body(self) -> Block:
        return self.node.blocks[0]

    def flows(self) -> list[Flow]:
        return []

    def replay(self, builder: Builder, values: dict[Value, Value]) -> list[Value]:
        builder.append(hook, rename(self.node.inputs, values), {}, [self.body.clone(values)])
        return []

    def execute(self, operands: Sequence[Any]) -> Execution:
        yield from ()
        return ()


hook = Op("hook", structural, structural, many=True, regions=HookView)
