"""The base class by which capture knows a function that `to_static` has wrapped."""


class StaticCallable:
    """Converted code inlines a call of one: it calls `__wrapped__` instead."""
