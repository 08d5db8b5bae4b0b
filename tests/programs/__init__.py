"""Programs that were written for NumPy alone."""


def program(make_arguments, smooth=True):
    """`make_arguments(rng)` gives one call. If `smooth`, the first result is differentiable in the first argument."""

    def mark(fn):
        fn.make_arguments, fn.is_smooth = make_arguments, smooth
        return fn

    return mark
