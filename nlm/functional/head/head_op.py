"""What a public function tells the driver: what it wants from the logits, and their gradient."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.head.arguments import launchers
from nlm.functional.head.memory import Needs, Work
from nlm.functional.head.options import Inputs, Options
from nlm.kernels.head.operands import Head, Rows, StoredLogits

# Given tokens, classes and any stored logits of theirs, it fills its last argument with a block G,
# and gives the factors r of its rows. The gradient of X Wᵀ + b is diag(r) G.
BlockGradient = Callable[[Rows, slice, StoredLogits | None, Tensor], Tensor]

OPS: dict[str, type["HeadOp"]] = {}


class HeadOp:
    """One call of a head function. A plan drives it, a chunk of tokens at a time.

    The constructor and the `empty_` methods also serve the compiler, so they read only shapes.
    """

    differentiable: ClassVar[int] = 1  # of its results, counted from the first
    saved_result: ClassVar[int | None] = None  # the one that backward reads

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            OPS[name] = cls

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.options, self.launch = inputs, options, launchers(options.kernels)
        x, weight = inputs.x, inputs.weight
        self.head = Head(
            x, weight, inputs.bias, options.temperature, options.softcap,
            batch_invariant=options.batch_invariant, budget=options.budget,
            exact_top=self.exact_top(),
        )  # fmt: skip
        self.work = Work(
            N=x.shape[0], D=x.shape[1], V=weight.shape[0], dtype=x.dtype, device=x.device,
            kernels=options.kernels, wanted=options.wanted, budget=options.budget,
            needs=self.needs(),
            sampled=options.sampled_backward if options.needs_dx or options.needs_dw else None,
        )  # fmt: skip

    @classmethod
    def count_results(cls, options: Options) -> int:
        return 1

    def empty(self, *shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        x = self.inputs.x
        return torch.empty(shape, dtype=dtype or acc_dtype(x.dtype), device=x.device)

    def flops(self, backward: bool) -> int:
        """Those of the plain formula, as utilisation figures count them, whatever the plan."""
        work = self.work
        return (
            2 * work.N * work.D * work.V * (work.wanted.x + work.wanted.weight if backward else 1)
        )

    def exact_top(self) -> int | None:
        """How many of a row's highest logits need float32's accuracy, if not all do."""
        return None

    def needs(self) -> Needs:
        raise NotImplementedError

    def prepare(self) -> Tensor | None:
        """Begin forward. Gives which tokens count, or None if all do."""
        return None

    def forward(self, rows: Rows, store: list[Tensor]) -> None:
        """Take these tokens' logits, and fill `store` if a plan gives one."""
        raise NotImplementedError

    def results(self) -> list[Tensor]:
        raise NotImplementedError

    def empty_results(self) -> list[Tensor]:
        raise NotImplementedError

    def state(self) -> list[Tensor]:
        """The few numbers for each token that `dlogits` needs."""
        return []

    def empty_state(self) -> list[Tensor]:
        return []

    def dlogits(self, state: list[Tensor], upstream: list[Tensor]) -> BlockGradient:
        """Begin backward. `state` ends with the `saved_result`, if there is one."""
        raise NotImplementedError

    # Each method below serves one plan, which is open only to an op that has it.

    def forward_and_dlogits(self, rows: Rows, out: Tensor) -> Tensor:
        """`forward`, and a `BlockGradient` of all classes for a scalar result's upstream of 1."""
        raise NotImplementedError

    def row_factors(self, rows: Rows, exponentials: Tensor) -> Tensor:
        """Make the stored exponentials of `rows` a G. Gives the batch's r for an upstream of 1."""
        raise NotImplementedError

    def differentiable_form(self, saved_result: Tensor | None) -> "HeadOp":
        """An op whose first result equals this one's."""
        raise NotImplementedError

    def has(self, method: Callable) -> bool:
        return getattr(type(self), method.__name__) is not method
