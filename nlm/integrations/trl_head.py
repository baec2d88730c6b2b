"""`nlm.patch_trl`: TRL's trainers score through `linear_logprobs`, in place of its chunked head."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional import linear_cross_entropy, linear_logprobs
from nlm.functional.head.arguments import budget_in_bytes
from nlm.functional.wiring import autocast_dtype, op_scope

TESTED, MODULE, NAME = "1.20", "trl.trainer.utils", "_ChunkedLogProbFunction"
STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def patch_trl(*, memory_budget: int | str | None = None) -> None:
    """Make TRL's SFT, DPO, KTO and GRPO trainers score through nlm, for every model in the process.

    A call that nlm does not serve goes to TRL's own code, with one warning. A release of TRL whose
    head has another interface raises `RuntimeError`.

    >>> patch_trl()  # doctest: +SKIP
    """
    import trl
    import trl.trainer.utils as utils

    budget, theirs = budget_in_bytes(memory_budget), getattr(utils, NAME, None)
    theirs = theirs.theirs if isinstance(theirs, _Head) else theirs
    forward = getattr(theirs, "forward", lambda: None)
    outputs = getattr(inspect.getmodule(forward), "OPTIONAL_OUTPUTS", None)
    names = [list(inspect.signature(each).parameters)[1:] for each in (forward, _Head.apply)]
    if names[0] != names[1] or outputs != STATISTICS:
        raise RuntimeError(
            f"TRL {trl.__version__} has another head than {TESTED}, which nlm knows; install "
            f"trl=={TESTED}.*, or leave out nlm.patch_trl()"
        )
    setattr(utils, NAME, _Head(theirs, budget))


def is_bypassed() -> bool:
    """Whether TRL is imported, and its trainers would never call a converted model's head."""
    patched = isinstance(getattr(sys.modules.get(MODULE), NAME, None), _Head)
    return "trl" in sys.modules and not patched


class _Head:
    """It stands in for TRL's autograd Function."""

    def __init__(self, theirs: Any, budget: int | None) -> None:
        self.theirs, self.budget = theirs, budget
        self.warned: set[str] = set()

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = STATISTICS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        cap = final_logit_softcapping
        if cause := _why_not(weight, logit_scale, support_ids, score_ids):
            if cause not in self.warned:
                warnings.warn(f"nlm leaves this scoring to TRL: {cause}", stacklevel=2)
                self.warned.add(cause)
            return self.theirs.apply(
                hidden, weight, bias, targets, temperature, chunk_size, cap, logit_scale, outputs,
                support_ids, score_ids,
            )  # fmt: skip
        dtype = autocast_dtype(hidden) or hidden.dtype
        # TRL's logits are cap · tanh(scale · z / cap) / temperature.
        head = {
            "linear_bias": None if bias is None else bias.to(dtype),
            "temperature": temperature / logit_scale,
            "softcap": None if cap is None else cap / logit_scale,
            "memory_budget": self.budget,
        }
        operands = (hidden.to(dtype), weight.to(dtype), targets)
        with op_scope("trl_head", hidden):
            return _score(operands, head, outputs)


def _why_not(weight: Tensor, scale: float, *ids: Tensor | None) -> str | None:
    if any(each is not None for each in ids):
        return "it has support_ids or score_ids"
    if hasattr(weight, "ds_id"):
        return "ZeRO-3 shards the head, and only TRL's backward gathers it again"
    return None if scale > 0 else f"its logit scale is {scale}"


def _score(operands: tuple, head: dict, outputs: tuple[str, ...]) -> tuple[Tensor | None, ...]:
    (x, weight, targets), scores = operands, linear_logprobs(*operands, **head)
    found = {"entropy": scores.entropy, "is_top1": scores.argmax == targets}
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:  # Σ p² is the sum at half the temperature
            colder = linear_logprobs(*operands, **head | {"temperature": head["temperature"] / 2})
            found["log_sum_sq_probs"] = colder.logsumexp - 2 * scores.logsumexp
        if "mean_logits" in outputs and head["softcap"] is None:
            wide, bias = acc_dtype(x.dtype), head["linear_bias"]
            mean = (x.to(wide) * weight.mean(0, dtype=wide)).sum(1)
            mean += 0 if bias is None else bias.mean(dtype=wide)
            found["mean_logits"] = mean / head["temperature"]
        elif "mean_logits" in outputs:  # under a cap it is not linear in x
            uniform = linear_cross_entropy(*operands, reduction="none", label_smoothing=1.0, **head)
            found["mean_logits"] = scores.logsumexp - uniform
    statistics = (found[name] if name in outputs else None for name in STATISTICS)
    return scores.logprobs, *statistics, None
