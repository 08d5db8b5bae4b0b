"""Custom ops: the user's kernels on plain arrays, as ops with gradients."""

from .definition import CustomOp, custom_op

__all__ = ["CustomOp", "custom_op"]
