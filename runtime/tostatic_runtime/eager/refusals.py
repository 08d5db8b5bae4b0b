"""Mistakes with gradients that eager and converted code refuse in the same words."""

from __future__ import annotations

from ..errors import ConversionError, GradientError, HostCallCure


class WrittenToPlainArray(GradientError, ValueError):
    """NumPy reports a refusal to give up one element as a ValueError about sequences."""


class ComplexLoss(GradientError, TypeError):
    """A complex result has no one gradient."""


def complex_loss() -> GradientError:
    return ComplexLoss(
        "A gradient is that of a real number, but this result is complex.",
        "differentiate its `.real`, its `.imag` or its `abs`.",
    )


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


def refuse_unseen_dependence(gradient: object) -> None:
    """A hook, for a result that depends on one whose gradient is being looked at."""
    if gradient is not None:
        raise GradientError(
            "One result of a converted function depends on another inside a loop, a branch or a list, where the "
            "gradient between them cannot be asked for or hooked.",
            "compute the later result from the earlier one after the loop or the branch, or outside the function.",
        )


def written_leaf() -> GradientError:
    return GradientError(
        "A leaf Tensor that needs a gradient, or a view of one, cannot be modified in place.",
        "write to a copy, or under `with ts.no_grad():` if this is an update of a parameter.",
    )


def lost_under_transform(conversion: str) -> GradientError:
    return GradientError(
        f"Turning a value that is being differentiated into {conversion} would lose its gradient.",
        "convert the function with `ts.to_static`, or use `ts.stop_gradient` if that is what you mean.",
    )


def new_leaf() -> GradientError:
    return GradientError(
        "A new leaf is made of a value that is being differentiated, and would lose its gradient.",
        "take the inner gradient with `ts.value_and_grad` too, or make the leaf of `ts.stop_gradient` of the value.",
    )


def swapped_rows() -> GradientError:
    return GradientError(
        "Rows of an array that is being differentiated are swapped through views, as by `shuffle`, which loses one.",
        "index with a permutation, as in `x[rng.permutation(len(x))]`, or convert the function with `ts.to_static`.",
    )


def no_attribute(cls: type, name: str) -> AttributeError:
    hint = ". To stop its gradient, use `ts.stop_gradient`" * (name in ("detach", "numpy"))
    return AttributeError(f"{cls.__name__!r} object has no attribute {name!r}{hint}")


def without_host_call(error: ConversionError) -> None:
    """For a refusal where a gradient is wanted: a host call would pass none, so it is no cure."""
    if isinstance(error._cure, HostCallCure):
        error._cure = (
            "write this step in NumPy operations, or give it a gradient with `ts.custom_op`. "
            "If it needs none, apply `ts.stop_gradient` to its arguments."
        )
