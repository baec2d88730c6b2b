"""The tile of logits that every matmul kernel of the head starts from."""

import torch
import triton
import triton.language as tl

from nlm.kernels.arithmetic import fast_tanh, indices, matmul_accumulate, rows_at, tanh
from nlm.kernels.head import operands

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
MIN_LOG = tl.constexpr(operands.MIN_LOG)

# Programs that run together share this many blocks of tokens, which stay in L2 while W streams by.
GROUP = tl.constexpr(16)


@triton.jit
def tiles_per_program(tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes.

    A constant 1 lets the compiler drop the loop, and with it a fifth of the registers.
    """
    if PERSISTENT:
        count = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))
    else:
        count = 1
    return count


@triton.jit
def tile_coordinates(
    tile_index: tl.tensor, token_blocks: tl.tensor, vocab_blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token block and vocab block of this program's tile number `tile_index`."""
    tile = tl.program_id(0) + tile_index * tl.num_programs(0)
    first = tile // (GROUP * vocab_blocks) * GROUP
    height = tl.minimum(token_blocks - first, GROUP)
    within = tile - first * vocab_blocks
    return first + within % height, within // height


@triton.jit
def matmul_tile(
    x: tl.tensor,
    w: tl.tensor,
    n0: tl.tensor,
    v0: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    stride_xn: tl.tensor,
    stride_xd: tl.tensor,
    stride_wv: tl.tensor,
    stride_wd: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The tile of X Wᵀ whose corner is (n0, v0), in float32. It is zero past either edge.

    Without `w`, cuBLAS has done the matmul, and `x` is its result in rows that are padded.
    """
    total = tl.zeros((BLOCK_N, BLOCK_V), tl.float32)
    if w is None:
        n, v = indices(n0, BLOCK_N)[:, None], v0 + tl.arange(0, BLOCK_V)[None, :]
        # Masking by the padded width, which is aligned, keeps the loads 16 bytes wide.
        total = tl.where(v < V, tl.load(x + n * stride_xn + v, (n < N) & (v < stride_xn), 0.0), 0.0)
    elif TMA:
        for d in range(0, D, BLOCK_D):
            total = tl.dot(x.load([n0, d]), w.load([v0, d]).T, total, input_precision=PRECISION)
    else:
        n, v = indices(n0, BLOCK_N), indices(v0, BLOCK_V)
        total = matmul_accumulate(
            total, rows_at(x, n, stride_xn, ALIGN), n < N, stride_xd,
            rows_at(w, v, stride_wv, ALIGN), v < V, stride_wd,
            D, BLOCK_D, x.dtype.element_ty, PRECISION,
        )  # fmt: skip
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, tile.shape[0], 2, tile.shape[1] // 2), 0, 2, 1))


@triton.jit
def subtiles(tile: tl.tensor, NUM_SUBTILES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cut a tile into 1, 2 or 4 by columns. An epilogue on the whole of a large tile spills."""
    if NUM_SUBTILES == 1:
        pieces = (tile,)
    else:
        left, right = _halves(tile)
        if NUM_SUBTILES == 2:
            pieces = (left, right)
        else:
            first, second = _halves(left)
            third, fourth = _halves(right)
            pieces = (first, second, third, fourth)
    return pieces


@triton.jit
def load_bias(bias: tl.tensor, step: tl.tensor, v: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The biases of classes `v` in float32, and -inf for those not `inside` the vocabulary."""
    if bias is None:
        values = tl.where(inside, 0.0, -float("inf"))
    else:
        values = tl.load(bias + v * step, inside, -float("inf")).to(tl.float32)
    return values


@triton.jit
def cap(value: tl.tensor, softcap: tl.tensor, FAST_TANH: tl.constexpr) -> tl.tensor:
    if softcap is not None:
        ratio = value * (1.0 / softcap)
        value = fast_tanh(ratio) if FAST_TANH else tanh(ratio)
    return value


@triton.jit
def biased_subtiles(
    acc: tl.tensor,
    bias: tl.tensor,
    step: tl.tensor,
    v0: tl.tensor,
    V: tl.tensor,
    NUM_SUBTILES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    if bias is not None:
        v = indices(v0, acc.shape[1])
        acc += load_bias(bias, step, v, v < V)[None, :]
    return subtiles(acc, NUM_SUBTILES)


@triton.jit
def capped_logits(
    subtile: tl.tensor,
    remaining: tl.tensor,
    bias: tl.tensor,
    softcap: tl.tensor,
    FAST_TANH: tl.constexpr,
) -> tl.tensor:
    """Cap one of the `biased_subtiles`. Columns from `remaining` on are -inf."""
    if softcap is not None or bias is None:
        beyond = tl.where(tl.arange(0, subtile.shape[1]) < remaining, 0.0, -float("inf"))
        subtile = cap(subtile, softcap, FAST_TANH) + beyond[None, :]
    return subtile


@triton.jit
def times_slope(value: tl.tensor, logit: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through the cap. The clamp serves logits that were masked to -inf."""
    if softcap is not None:
        value *= tl.maximum(1.0 - logit * logit, 0.0)
    return value


@triton.jit
def store_subtile(
    out: tl.tensor,
    values: tl.tensor,
    n0: tl.tensor,
    v0: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    stride_out: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    if TMA:
        out.store([n0, v0], values.to(out.dtype))
    else:
        n, v = indices(n0, values.shape[0]), v0 + tl.arange(0, values.shape[1])
        inside = (n < N)[:, None] & (v < width)[None, :]
        tl.store(out + n[:, None] * stride_out + v[None, :], values, inside)
