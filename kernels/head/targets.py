"""The target's score for each token, taken before the large product so that it can be the shift."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import add_product, indices, rows_at
from nlm.kernels.head.operands import Head
from nlm.kernels.head.scores import cap, load_bias
from nlm.kernels.head.tiling import takes_quick_cap
from nlm.kernels.runtime.launch import count_tiles, dot_precision, launch, row_alignment

BLOCK = 32


@triton.jit(do_not_specialize=["N", "K", "V", "offset"])
def nlm_target_scores(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, target: tl.tensor, out: tl.tensor,
    N: tl.tensor, K: tl.tensor, V: tl.tensor, offset: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, w_row: tl.tensor, w_step: tl.tensor,
    bias_step: tl.tensor, softcap: tl.tensor,
    D: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, QUICK: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """out[n, k] = cap(x[n] · w[v] + bias[v]), where v = target[n, k]. A program owns BLOCK ids.

    The dot products are the diagonal of a small matrix product, so that they are rounded as the
    large product rounds the other words. TF32 truncates, and that bias must be common to cancel.
    """
    entry = indices(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    n = entry // K
    v = tl.load(target + entry, n < N, -1) - offset
    here = (v >= 0) & (v < V)
    square = add_product(
        tl.zeros((BLOCK, BLOCK), tl.float32), rows_at(x, n, x_row, ALIGN), here, x_step,
        rows_at(w, v, w_row, ALIGN), here, w_step, D, 64, x.dtype.element_ty, PRECISION,
    )  # fmt: skip
    lane = tl.arange(0, BLOCK)
    diagonal = tl.sum(tl.where(lane[:, None] == lane[None, :], square, 0.0), 1)
    score = cap(diagonal + load_bias(bias, bias_step, v, here), softcap, QUICK)
    tl.store(out + entry, tl.where(here, score, 0.0), n < N)


def target_scores(head: Head, target: Tensor) -> Tensor:
    """The score of each of the contiguous (N, K) ids, and 0 for one outside the head's words."""
    x, w, bias = head.x, head.weight, head.bias
    (N, K), D = target.shape, x.shape[1]
    out = torch.empty((N, K), dtype=torch.float32, device=x.device)
    launch(
        nlm_target_scores, (count_tiles(N * K, BLOCK),), x.device,
        x, w, bias, target, out, N, K, len(w), head.offset, *x.stride(), *w.stride(),
        0 if bias is None else bias.stride(0), head.softcap,
        D=D, BLOCK=BLOCK, PRECISION=dot_precision(x.dtype), QUICK=takes_quick_cap(head),
        ALIGN=row_alignment(x.stride(0), w.stride(0)),
    )  # fmt: skip
    return out
