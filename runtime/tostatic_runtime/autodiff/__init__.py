"""From a forward program to a backward one."""

from .cotangents import ALWAYS, Cotangent
from .residuals import Forward
from .reverse import pull_back

__all__ = ["ALWAYS", "Cotangent", "Forward", "pull_back"]
