"""The plain loss's arithmetic on one number for each token, which is two dozen PyTorch ops.

Each kernel is one program, so a sum needs no second launch. N is tiny beside the GEMMs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.head.operands import Targets
from nlm.kernels.runtime.launch import WITH_ASSERTIONS, launch

BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["N", "V", "ignore_index"])
def nlm_read_targets(
    ids: tl.tensor, token_weight: tl.tensor | None, labels: tl.tensor, counted: tl.tensor,
    weights: tl.tensor, total: tl.tensor, N: tl.tensor, V: tl.tensor, ignore_index: tl.tensor,
    stride_ids: tl.tensor, stride_weight: tl.tensor,
) -> None:  # fmt: skip
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        n = indices(start, BLOCK)
        target = tl.load(ids + n * stride_ids, n < N, 0).to(tl.int64)
        ignored = target == ignore_index
        valid = ignored | ((target >= 0) & (target < V)) | (n >= N)
        tl.device_assert(valid, "target needs ids from 0 to V - 1, or ignore_index")
        weight = tl.where(ignored | (n >= N), 0.0, 1.0)
        if token_weight is not None:
            given = tl.load(token_weight + n * stride_weight, n < N, 0).to(tl.float32)
            weight = tl.where(ignored, 0.0, given)
        tl.store(labels + n, tl.where(weight == 0.0, -1, target), n < N)
        tl.store(counted + n, weight != 0.0, n < N)
        tl.store(weights + n, weight, n < N)
        sums += weight
    tl.store(total, tl.sum(sums, 0))


def read_targets(
    ids: Tensor, token_weight: Tensor | None, ignore_index: int, V: int, dtype: torch.dtype
) -> Targets:
    N, device = len(ids), ids.device
    kinds = ((N, torch.int64), (N, torch.bool), (N, dtype), ((), dtype))
    found = Targets._make(torch.empty(size, dtype=kind, device=device) for size, kind in kinds)
    launch(
        nlm_read_targets, (1,), device, ids, token_weight, *found, N, V, ignore_index,
        ids.stride(0), 0 if token_weight is None else token_weight.stride(0), num_warps=8,
        **WITH_ASSERTIONS,
    )  # fmt: skip
    return found


@triton.jit(do_not_specialize=["N"])
def nlm_reduce_loss(
    losses: tl.tensor, totals: tl.tensor, weights: tl.tensor, divisor: tl.tensor | None,
    result: tl.tensor, factors: tl.tensor, N: tl.tensor, logit_scale: tl.tensor,
    SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """The weighted losses, and the factors that make the stored exponentials their gradient."""
    sums, count = tl.zeros((BLOCK,), tl.float32), 1.0
    if divisor is not None:
        count = tl.load(divisor)
    for start in range(0, N, BLOCK):
        n = indices(start, BLOCK)
        weight, total = tl.load(weights + n, n < N, 0.0), tl.load(totals + n, n < N, 1.0)
        loss = tl.where(weight == 0.0, 0.0, tl.load(losses + n, n < N, 0.0) * weight)
        factor = weight / count / total * logit_scale
        tl.store(factors + n, tl.where(weight == 0.0, 0.0, factor), n < N)
        if SUMS:
            sums += loss
        else:
            tl.store(result + n, loss, n < N)
    if SUMS:
        tl.store(result, tl.sum(sums, 0) / count)


def reduce_loss(
    losses: Tensor, totals: Tensor, targets: Targets, reduction: str, logit_scale: float
) -> tuple[Tensor, Tensor]:
    sums, factors = reduction != "none", torch.empty_like(losses)
    result = torch.empty(() if sums else losses.shape, dtype=losses.dtype, device=losses.device)
    launch(
        nlm_reduce_loss, (1,), losses.device, losses, totals, targets.weights,
        targets.total if reduction == "mean" else None, result, factors, len(losses), logit_scale,
        SUMS=sums, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return result, factors


@triton.jit(do_not_specialize=["N"])
def nlm_times_upstream(
    factors: tl.tensor, upstream: tl.tensor, out: tl.tensor, N: tl.tensor, stride: tl.tensor
) -> None:
    for start in range(0, N, BLOCK):
        n = indices(start, BLOCK)
        a, b = tl.load(factors + n, n < N, 0.0), tl.load(upstream + n * stride, n < N, 0.0)
        tl.store(out + n, tl.where((a == 0.0) | (b == 0.0), 0.0, a * b), n < N)


def times_upstream(factors: Tensor, upstream: Tensor) -> Tensor:
    """A zero on either side gives 0, even beside a NaN."""
    out, stride = torch.empty_like(factors), upstream.stride(0) if upstream.dim() else 0
    launch(
        nlm_times_upstream, (1,), out.device, factors, upstream, out, len(out), stride, num_warps=8
    )
    return out
