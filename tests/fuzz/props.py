"""The user's own classes, context managers and outer state, which generated functions may name."""

import contextlib
from types import SimpleNamespace

outer = SimpleNamespace()


def reset_outer():
    outer.count, outer.seen = 0, []


class Stuck(ArithmeticError):
    def __init__(self, at):
        super().__init__("stuck", at)
        self.at = at


class Logged:
    """Prints how it is left, and swallows errors of some classes."""

    def __init__(self, *swallowed):
        self.swallowed = swallowed

    def __enter__(self):
        print("enter")
        return self

    def __exit__(self, cls, error, traceback):
        print("exit", cls is None)
        return isinstance(error, self.swallowed)


@contextlib.contextmanager
def rolled_back(array):
    """An error undoes the writes to the array. A `LookupError` ends there."""
    before = array.copy()
    try:
        yield
    except Exception as error:
        array[...] = before
        if not isinstance(error, LookupError):
            raise
