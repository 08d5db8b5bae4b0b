"""Mistakes with gradients that eager and converted code refuse in the same words."""

from __future__ import annotations

from ..errors import GradientError


def no_history() -> GradientError:
    return GradientError(
        "This Tensor has no gradient history: nothing that it was computed from needs a gradient.",
        "make the inputs with `stop_gradient=False`, and compute it outside `no_grad`.",
    )


def constant_input(position: int) -> GradientError:
    return GradientError(f"Input {position} of ts.grad needs no gradient.", "make it with `stop_gradient=False`.")


def unused_input(position: int) -> GradientError:
    return GradientError(
        f"The outputs do not depend on input {position} of ts.grad.", "pass `allow_unused=True` to get None."
    )


def idle_hook() -> GradientError:
    return GradientError("A hook on a Tensor that needs no gradient would never run.")


def written_leaf() -> GradientError:
    return GradientError(
        "A leaf Tensor that needs a gradient, or a view of one, cannot be modified in place.",
        "write to a copy, or under `with ts.no_grad():` if this is an update of a parameter.",
    )
