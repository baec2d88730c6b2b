"""A drop-in output layer, which fuses whatever loss is taken of its logits."""

from typing import Any

from torch import Tensor, nn

from nlm.deferred.head import call_head
from nlm.deferred.settings import Settings
from nlm.functional.exporting import NotScriptable
from nlm.functional.head.arguments import budget_in_bytes, check_sample_fraction


class DeferredLinear(NotScriptable, nn.Linear):
    """An `nn.Linear` whose logits are built only if something needs them.

    Views and ops that treat each row alone leave them deferred. Cross-entropy and its kin then run
    as fused ops, and other reductions over the classes a block of rows at a time, within
    `memory_budget`. What mixes rows, or reads the whole, builds them. In training that warns once,
    with `LogitsBuiltWarning`, or with `strict` raises `RuntimeError`. `sampled_backward` is as in
    `linear_cross_entropy`.

    >>> logits = DeferredLinear(8, 100, strict=True)(torch.randn(2, 5, 8))
    >>> target = torch.randint(100, (2, 5))
    >>> nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), target[:, 1:]).backward()
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        memory_budget: int | str | None = None,
        strict: bool = False,
        sampled_backward: float | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._nlm = Settings(
            budget_in_bytes(memory_budget), bool(strict), check_sample_fraction(sampled_backward)
        )

    def forward(self, input: Tensor) -> Tensor:
        return call_head(self, nn.Linear.forward, (input,), {})
