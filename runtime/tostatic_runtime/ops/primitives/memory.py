"""The ops by which a gradient keeps to its budget of memory."""

from __future__ import annotations

from ...ir import BOOL, INT, Cost, Op, Schema, sizes, weak
from ...ir.op import InternalOp
from ...ir.schema import is_count
from ...system import memory_left_by_ulimit, memory_limit


def _default_budget() -> int:
    """In round numbers, so that the machine code that holds it is found in the cache again."""
    share = min(memory_limit() // 3, memory_left_by_ulimit() // 2)
    return share >> (dropped := max(share.bit_length() - 3, 0)) << dropped


# In bytes: those that were `given`, or the default. The optimiser makes a constant of it, so a saved program has the
# default of the process that runs it.
gradient_budget = Op(
    "gradient_budget",
    lambda given=None: _default_budget() if given is None else given,
    lambda **_: weak(INT, sizes.fresh()),
    schema=Schema("", optional={"given": is_count}),
)

# Its operand, which says that residuals are dropped. That is rare, so native code is first compiled for False.
over_budget = Op("over_budget", bool, lambda flag: weak(BOOL), cost=Cost.CHEAP, schema=Schema("b"))


class OverBudget(MemoryError):
    """A program that was specialised for False has met True. No landing pad sees this, and no user."""


def _give_up_if(flag: bool) -> tuple[()]:
    if flag:
        raise OverBudget
    return ()


give_up_if = InternalOp("give_up_if", _give_up_if, lambda flag: (), effect=True, many=True)
