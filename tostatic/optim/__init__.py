"""Optimisers that update parameters in place, eagerly or as part of a converted training step."""

from tostatic_runtime.optim import merged_momentum

from .clip import ClipGradByGlobalNorm
from .optimizer import Optimizer
from .rules import SGD, Adam, AdamW, Momentum

__all__ = ["Adam", "AdamW", "ClipGradByGlobalNorm", "Momentum", "Optimizer", "SGD", "merged_momentum"]
