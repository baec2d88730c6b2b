"""Logits from a CPU's own 16-bit GEMM, for decoding, where casting the weight would cost most.

That GEMM rounds each result to 16 bits, which moves a logit near -100 by up to 0.25. So a shift is
subtracted inside it, before the rounding, and the highest logits are then taken again in float32.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from nlm.common import onednn
from nlm.kernels.head.operands import Head

MAX_TOKENS, MIN_WEIGHT = 64, 2**20  # beyond these, casting the weight is a small part of the work
PROBES = 64  # classes whose highest logit is the shift
MAX_SHIFTED = 64.0  # up to which bfloat16 rounds by no more than 1/8
MAX_EXACT = 256
RESCORED_VALUES = 2**19  # of the weight, at a time


def is_decoding(head: Head) -> bool:
    """Whether a CPU has a few tokens to decode, and may take what memory it likes."""
    free = head.exact_top is not None and head.budget is None and not head.batch_invariant
    return free and head.x.is_cpu and len(head.x) <= MAX_TOKENS


def suits(head: Head) -> bool:
    if head.exact_top is None or not is_decoding(head) or head.x.itemsize != 2:
        return False
    few = head.exact_top <= min(MAX_EXACT, len(head.weight) // 64)
    large = head.weight.numel() >= MIN_WEIGHT and head.weight.is_contiguous()
    # One token's GEMM only waits for memory, whatever instructions the processor has.
    fast = onednn.is_native(head.x.dtype) or (len(head.x) == 1 and torch.backends.mkldnn.enabled)
    return few and large and bool(fast)


def fill(head: Head, out: Tensor) -> bool:
    """X Wᵀ + b, exact at each row's `exact_top` highest. False if that cannot be vouched for."""
    x, weight, k = head.x, head.weight, head.exact_top
    probes = weight[:: len(weight) // PROBES + 1]
    shift = linear(x.float(), probes.float()).amax(1).to(x.dtype)
    shifted = linear(weight, x, -shift)  # (V, N), which oneDNN takes faster than the transpose
    lowest, highest = shifted.aminmax()
    reach = max(-lowest.item(), highest.item())
    if not reach <= MAX_SHIFTED:
        return False
    out.copy_(shifted.T.contiguous()).add_(shift[:, None].float())
    if head.bias is not None:
        out += head.bias
    if not k:
        return True
    coarse, ids = out.topk(2 * k + 32, sorted=False)
    exact = torch.empty_like(coarse)
    step = max(RESCORED_VALUES // (ids.shape[1] * x.shape[1]), 1)
    for rows, own, into in zip(
        x.float().split(step), ids.split(step), exact.split(step), strict=True
    ):
        chosen = weight.index_select(0, own.flatten()).float().view(*own.shape, -1)
        torch.sum(chosen.mul_(rows[:, None]), 2, out=into)
    if head.bias is not None:
        exact += head.bias[ids]
    out.scatter_(1, ids, exact)
    rounding = reach * torch.finfo(x.dtype).eps / 2
    return bool((coarse.amin(1) + rounding < exact.topk(k).values[:, -1]).all())
