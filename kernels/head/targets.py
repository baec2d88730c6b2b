"""The target's logit for each token, taken before the large matmul so that it can be the shift."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, matmul_accumulate, rows_at
from nlm.kernels.head.logits import cap, load_bias
from nlm.kernels.head.operands import Head
from nlm.kernels.head.tiling import takes_fast_tanh
from nlm.kernels.runtime.launch import count_tiles, dot_precision, launch, row_alignment

BLOCK = 32


@triton.jit(do_not_specialize=["N", "K", "V", "offset"])
def nlm_target_logits(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, target: tl.tensor, out: tl.tensor,
    N: tl.tensor, K: tl.tensor, V: tl.tensor, offset: tl.tensor,
    stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor, stride_wd: tl.tensor,
    stride_bias: tl.tensor, softcap: tl.tensor,
    D: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr, FAST_TANH: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """out[n, k] = cap(x[n] · w[v] + bias[v]), where v = target[n, k]. A program owns BLOCK ids.

    The dot products are the diagonal of a small matmul, so that they are rounded as the large
    matmul rounds the other classes. TF32 truncates, and that bias must be common to cancel.
    """
    entry = indices(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    n = entry // K
    v = tl.load(target + entry, n < N, -1) - offset
    here = (v >= 0) & (v < V)
    square = matmul_accumulate(
        tl.zeros((BLOCK, BLOCK), tl.float32), rows_at(x, n, stride_xn, ALIGN), here, stride_xd,
        rows_at(w, v, stride_wv, ALIGN), here, stride_wd, D, 64, x.dtype.element_ty, PRECISION,
    )  # fmt: skip
    lane = tl.arange(0, BLOCK)
    diagonal = tl.sum(tl.where(lane[:, None] == lane[None, :], square, 0.0), 1)
    logit = cap(diagonal + load_bias(bias, stride_bias, v, here), softcap, FAST_TANH)
    tl.store(out + entry, tl.where(here, logit, 0.0), n < N)


def target_logits(head: Head, target: Tensor) -> Tensor:
    """The logit of each of the contiguous (N, K) ids, and 0 for one outside the head's classes."""
    x, w, bias = head.x, head.weight, head.bias
    (N, K), D = target.shape, x.shape[1]
    out = torch.empty((N, K), dtype=torch.float32, device=x.device)
    launch(
        nlm_target_logits, (count_tiles(N * K, BLOCK),), x.device,
        x, w, bias, target, out, N, K, len(w), head.offset, *x.stride(), *w.stride(),
        0 if bias is None else bias.stride(0), head.softcap,
        D=D, BLOCK=BLOCK, PRECISION=dot_precision(x.dtype), FAST_TANH=takes_fast_tanh(head),
        ALIGN=row_alignment(x.stride(0), w.stride(0)),
    )  # fmt: skip
    return out
