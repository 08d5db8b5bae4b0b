"""The ops that keep an outer array in step with a host call. `passes.barriers` lowers them, so no back end meets one.

Both take the array's present value, and the list of the call's outer objects, which is the input at `frame`. The array
itself is the item at `item` there, and the program reads it as the input at `position`.
"""

from __future__ import annotations

from ...ir.op import InternalOp, structural

# Makes the caller's array hold this value. Without `is_stale` it does already, but the host is about to change it.
# Without `is_written`, the program itself never writes to that array.
publish = InternalOp(
    "publish", structural, lambda *_, **__: (), raises=lambda node: (KeyboardInterrupt,), effect=True, many=True
)

# What the caller's array holds now.
reread = InternalOp("reread", structural, lambda x, _, **attrs: x, effect=True)
