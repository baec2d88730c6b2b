"""What has been done to deferred logits, where the fused ops can do the same."""

import math
from typing import Any, NamedTuple

from torch import Tensor


class Recipe(NamedTuple):
    """The values are scale · tanh((x Wᵀ + b + bias / bias_scale) / softcap), or without a cap
    scale · (x Wᵀ + b + bias / bias_scale). After a log-softmax, they are log_scale times that's.

    A method gives None if its result has no such form.
    """

    classes: range  # the rows of W
    arithmetic: int = 0  # how many ops made it, other than casts and views
    bias: Tensor | None = None
    bias_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    log_scale: float | None = None
    exponentiated: bool = False  # after the log-softmax, which makes it a softmax

    def _then(self, **changes: Any) -> "Recipe":
        return self._replace(arithmetic=self.arithmetic + 1, **changes)

    def cut(self, classes: range) -> "Recipe | None":
        if self.log_scale is not None or self.bias is not None:
            return None
        return self._replace(classes=self.classes[classes.start : classes.stop])

    def scaled(self, number: Any, divide: bool = False) -> "Recipe | None":
        if self.exponentiated or type(number) not in (int, float) or not 0 < abs(number) < math.inf:
            return None
        factor = 1 / number if divide else number
        if self.log_scale is not None:
            return self._then(log_scale=self.log_scale * factor)
        return self._then(scale=self.scale * factor) if factor > 0 else None

    def capped(self) -> "Recipe | None":
        if self.softcap is not None or self.log_scale is not None:
            return None
        return self._then(scale=1.0, softcap=1 / self.scale)

    def biased(self, bias: Tensor) -> "Recipe | None":
        if self.bias is not None or self.softcap is not None or self.log_scale is not None:
            return None
        return self._then(bias=bias, bias_scale=self.scale)

    def normalised(self, log: bool) -> "Recipe | None":
        return self._then(log_scale=1.0, exponentiated=not log) if self.log_scale is None else None

    def has_softmax_of(self, other: "Recipe") -> bool:
        same = (self.classes, self.scale, self.softcap) == (
            other.classes,
            other.scale,
            other.softcap,
        )
        return same and self.bias is other.bias

    def has_values_of(self, other: "Recipe") -> bool:
        same = (self.log_scale, self.exponentiated) == (other.log_scale, other.exponentiated)
        return same and self.has_softmax_of(other)

    def options(self) -> dict[str, Any]:
        return {"temperature": (self.softcap or 1.0) / self.scale, "softcap": self.softcap}
