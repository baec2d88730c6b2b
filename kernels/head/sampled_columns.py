"""The two passes that a sampled backward makes over a block G of the logits' gradient.

Both see Q = diag(r) G with each row's target entry zeroed. A row whose r is 0 is zero in Q, even
if it holds a NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.head.operands import Marginals
from nlm.kernels.runtime.launch import cdiv, launch

BLOCK_N, BLOCK_V = 32, 128


@triton.jit
def _load_q(
    g: tl.tensor, r: tl.tensor, target: tl.tensor, n: tl.tensor, v: tl.tensor, N: tl.tensor,
    inside: tl.tensor, stride_g: tl.tensor,
) -> tl.tensor:  # fmt: skip
    factor, own = tl.load(r + n, n < N, 0.0)[:, None], tl.load(target + n, n < N, -1)[:, None]
    values = tl.load(
        g + n[:, None] * stride_g + v[None, :], (n < N)[:, None] & inside[None, :], 0.0
    )
    return tl.where((factor == 0.0) | (own == v[None, :]), 0.0, values.to(tl.float32) * factor)


@triton.jit(do_not_specialize=["N"])
def nlm_marginals(
    g: tl.tensor, r: tl.tensor, target: tl.tensor, row_sums: tl.tensor, column_sums: tl.tensor,
    column_squares: tl.tensor, N: tl.tensor, width: tl.tensor, V: tl.tensor, stride_g: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK_V columns. It reads them once, and writes its part of each row's sum."""
    block = tl.program_id(0)
    v = indices(block * BLOCK_V, BLOCK_V)
    sums, squares = (
        tl.zeros((BLOCK_N, BLOCK_V), tl.float32),
        tl.zeros((BLOCK_N, BLOCK_V), tl.float32),
    )
    for start in tl.range(0, N, BLOCK_N, num_stages=3):
        n = indices(start, BLOCK_N)
        # G's rows are padded to `width`, so whole vectors can be loaded where V is odd.
        q = tl.where((v < V)[None, :], _load_q(g, r, target, n, v, N, v < width, stride_g), 0.0)
        sums, squares = sums + q, tl.fma(q, q, squares)
        tl.store(row_sums + block.to(tl.int64) * N + n, tl.sum(q, 1), n < N)
    tl.store(column_sums + v, tl.sum(sums, 0), v < V)
    tl.store(column_squares + v, tl.sum(squares, 0), v < V)


def marginals(g: Tensor, r: Tensor, target: Tensor, V: int) -> Marginals:
    """Of the first V columns. `r` and `target` are contiguous."""
    (N, width), blocks = g.shape, cdiv(V, BLOCK_V)
    rows, sums, squares = (r.new_empty(shape) for shape in ((blocks, N), V, V))
    launch(
        nlm_marginals, (blocks,), g.device, g, r, target, rows, sums, squares,
        N, width, V, g.stride(0), BLOCK_N, BLOCK_V, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return Marginals(rows.sum(0), sums, squares)


@triton.jit(do_not_specialize=["N"])
def nlm_gather_columns(
    g: tl.tensor, r: tl.tensor, target: tl.tensor, columns: tl.tensor, weights: tl.tensor,
    out: tl.tensor, N: tl.tensor, K: tl.tensor, stride_g: tl.tensor,
    BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """out = Q[:, columns] * weights. A program owns BLOCK_N x BLOCK_V entries of it."""
    blocks = tl.cdiv(K, BLOCK_V)
    n = indices(tl.program_id(0) // blocks * BLOCK_N, BLOCK_N)
    k = indices(tl.program_id(0) % blocks * BLOCK_V, BLOCK_V)
    q = _load_q(g, r, target, n, tl.load(columns + k, k < K, 0), N, k < K, stride_g)
    q *= tl.load(weights + k, k < K, 0.0)[None, :]
    tl.store(out + n[:, None] * K + k[None, :], q, (n < N)[:, None] & (k < K)[None, :])


def gather_columns(
    g: Tensor, r: Tensor, target: Tensor, columns: Tensor, weights: Tensor
) -> Tensor:
    """Sorted `columns` let neighbouring threads share a sector of memory."""
    N, K = len(g), len(columns)
    out = torch.empty((N, K), dtype=g.dtype, device=g.device)
    launch(
        nlm_gather_columns, (cdiv(N, BLOCK_N) * cdiv(K, BLOCK_V),), g.device,
        g, r, target, columns, weights, out, N, K, g.stride(0), BLOCK_N, BLOCK_V, num_warps=8,
    )  # fmt: skip
    return out
