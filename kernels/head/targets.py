"""The targets: which of them count, and their logits, which become the large matmul's shifts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, matmul_accumulate, rows_at
from nlm.kernels.head.logits import cap, load_bias
from nlm.kernels.head.operands import Head, Targets
from nlm.kernels.head.row_factors import TOKENS
from nlm.kernels.head.tiling import takes_fast_tanh
from nlm.kernels.runtime.launch import WITH_ASSERTIONS, cdiv, dot_precision, launch, row_alignment

BLOCK = 32


@triton.jit(do_not_specialize=["N", "V", "ignore_index"])
def nlm_read_targets(
    ids: tl.tensor, token_weight: tl.tensor | None, labels: tl.tensor, counted: tl.tensor,
    weights: tl.tensor, total: tl.tensor, N: tl.tensor, V: tl.tensor, ignore_index: tl.tensor,
    stride_ids: tl.tensor, stride_weight: tl.tensor,
) -> None:  # fmt: skip
    """One program, so that the sum of the weights needs no second launch."""
    sums = tl.zeros((TOKENS,), tl.float32)
    for start in range(0, N, TOKENS):
        n = indices(start, TOKENS)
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
    N, device = ids.shape[0], ids.device
    kinds = ((N, torch.int64), (N, torch.bool), (N, dtype), ((), dtype))
    found = Targets._make(torch.empty(size, dtype=kind, device=device) for size, kind in kinds)
    launch(
        nlm_read_targets, (1,), device, ids, token_weight, *found, N, V, ignore_index,
        ids.stride(0), 0 if token_weight is None else token_weight.stride(0), num_warps=8,
        **WITH_ASSERTIONS,
    )  # fmt: skip
    return found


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
    How cuBLAS rounds is not ours to match, so before its GEMM PRECISION is None, for float32 sums.
    """
    entry = indices(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    n = entry // K
    v = tl.load(target + entry, n < N, -1) - offset
    here = (v >= 0) & (v < V)
    x_rows, w_rows = rows_at(x, n, stride_xn, ALIGN), rows_at(w, v, stride_wv, ALIGN)
    if PRECISION is None:
        terms = tl.zeros((BLOCK, 64), tl.float32)
        for start in range(0, D, 64):
            d = indices(start, 64)[None, :]
            inside = here[:, None] & (d < D)
            features = tl.load(x_rows[:, None] + d * stride_xd, inside, 0.0).to(tl.float32)
            terms += features * tl.load(w_rows[:, None] + d * stride_wd, inside, 0.0).to(tl.float32)
    else:
        square = matmul_accumulate(
            tl.zeros((BLOCK, BLOCK), tl.float32), x_rows, here, stride_xd, w_rows, here, stride_wd,
            D, 64, x.dtype.element_ty, PRECISION,
        )  # fmt: skip
        lane = tl.arange(0, BLOCK)
        terms = tl.where(lane[:, None] == lane[None, :], square, 0.0)
    logit = cap(tl.sum(terms, 1) + load_bias(bias, stride_bias, v, here), softcap, FAST_TANH)
    tl.store(out + entry, tl.where(here, logit, 0.0), n < N)


def target_logits(head: Head, target: Tensor) -> Tensor:
    """The logit of each of the contiguous (N, K) ids, and 0 for one outside the head's classes."""
    x, w, bias = head.x, head.weight, head.bias
    (N, K), D = target.shape, x.shape[1]
    out = torch.empty((N, K), dtype=torch.float32, device=x.device)
    precision = None if head.tiles[0].tile.by_cublas else dot_precision(x.dtype)
    launch(
        nlm_target_logits, (cdiv(N * K, BLOCK),), x.device,
        x, w, bias, target, out, N, K, w.shape[0], head.offset, *x.stride(), *w.stride(),
        0 if bias is None else bias.stride(0), head.softcap,
        D=D, BLOCK=BLOCK, PRECISION=precision, FAST_TANH=takes_fast_tanh(head),
        ALIGN=row_alignment(x.stride(0), w.stride(0)),
    )  # fmt: skip
    return out
