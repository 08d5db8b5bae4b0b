"""What a trial finds.

The process that draws the cases imports this but not tostatic: Hypothesis draws on the constants in imported source,
so a seed would give other cases after any edit.
"""

from collections import Counter
from dataclasses import dataclass, field

ROUTES = ("interpreter", "native", "saved", "gradient")
EXTRA_ROUTES = ("vmap", "forward", "checkpointed")  # taken only when they are asked for


@dataclass
class Verdict:
    status: str = "agreed"  # or "refused", "wrong" or "crashed"
    route: str = ""
    kind: str = ""
    detail: str = ""
    counts: Counter = field(default_factory=Counter)

    @property
    def is_fault(self):
        return self.status in ("wrong", "crashed")

    def __str__(self):
        return f"{self.status} ({self.route}): {self.kind}\n{self.detail}"
