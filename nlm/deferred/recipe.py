"""What has been done to deferred logits, in the terms that the fused ops take."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


class Recipe(NamedTuple):
    """The values are scale · tanh((x Wᵀ + b + bias / bias_scale) / softcap), or without a cap
    scale · (x Wᵀ + b + bias / bias_scale). After a log-softmax, they are log_scale times that's.

    A method gives None if its result has no such form.
    """

    steps: tuple[Step, ...] = ()  # to build the values, with the caller's own rounding
    arithmetic: int = 0  # how many of the steps are not casts
    bias: Tensor | None = None
    bias_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    log_scale: float | None = None

    def _then(self, step: Step, **changes: Any) -> "Recipe":
        return self._replace(steps=(*self.steps, step), arithmetic=self.arithmetic + 1, **changes)

    def cast(self, dtype: torch.dtype) -> "Recipe":
        return self._replace(steps=(*self.steps, lambda z: z.to(dtype)))

    def scaled(self, number: Any, divide: bool = False) -> "Recipe | None":
        if type(number) not in (int, float) or not 0 < abs(number) < math.inf:
            return None
        factor = 1 / number if divide else number
        step: Step = (lambda z: z / number) if divide else (lambda z: z * number)
        if self.log_scale is not None:
            return self._then(step, log_scale=self.log_scale * factor)
        return self._then(step, scale=self.scale * factor) if factor > 0 else None

    def capped(self) -> "Recipe | None":
        if self.softcap is not None or self.log_scale is not None:
            return None
        return self._then(torch.tanh, scale=1.0, softcap=1 / self.scale)

    def biased(self, bias: Tensor) -> "Recipe | None":
        if self.bias is not None or self.softcap is not None or self.log_scale is not None:
            return None
        return self._then(lambda z: z + bias, bias=bias, bias_scale=self.scale)

    def normalised(self) -> "Recipe | None":
        if self.log_scale is not None:
            return None
        return self._then(lambda z: z.log_softmax(-1), log_scale=1.0)

    def has_softmax_of(self, other: "Recipe") -> bool:
        same = (self.scale, self.softcap) == (other.scale, other.softcap)
        return same and self.bias is other.bias

    def options(self) -> dict[str, Any]:
        return {"temperature": (self.softcap or 1.0) / self.scale, "softcap": self.softcap}
