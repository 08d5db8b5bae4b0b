"""The program: a top block, and the functions that it calls."""

from __future__ import annotations

from dataclasses import dataclass

from .functions import Function, callee_of, calls_in, functions_called
from .graph import Block, Value


@dataclass(eq=False, repr=False)
class Program:
    """A named block that reads nothing but its arguments."""

    name: str
    body: Block

    @property
    def inputs(self) -> list[Value]:
        return self.body.args

    @property
    def outputs(self) -> list[Value]:
        return self.body.yields

    @property
    def functions(self) -> list[Function]:
        return functions_called(self.body)

    @property
    def bodies(self) -> list[Block]:
        """Its top block, then that of each function."""
        return [self.body, *(function.body for function in self.functions)]

    def clone(self) -> Program:
        """A copy that shares no block with it, so a pass may edit its functions too."""
        body = self.body.clone({})
        copies = {old: Function(old.name, old.body.clone({}), old.results[:]) for old in self.functions}
        for block in [body, *(copy.body for copy in copies.values())] if copies else ():
            for call in calls_in(block):
                call.attrs = {"callee": copies[callee_of(call)]}
        return Program(self.name, body)

    def __str__(self) -> str:
        from .printer import format_program

        return format_program(self)

    def _repr_svg_(self) -> str | None:
        from .drawing import notebook_picture

        return notebook_picture(self)
