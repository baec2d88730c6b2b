"""The gradient of the loss with respect to a block of logits, recomputed from X and W."""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head.operands import Head, Totals
from nlm.kernels.head.scores import (
    load_bias,
    locate,
    product_tile,
    scores_of,
    store_strip,
    strips,
    times_slope,
    turns,
)
from nlm.kernels.head.tiling import launch_tiles, tile_for


@triton.jit(do_not_specialize=["N", "offset"])
def _loss_gradient(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, w_row: tl.tensor, w_step: tl.tensor,
    bias_step: tl.tensor, out_row: tl.tensor, coldness: tl.tensor, softcap: tl.tensor,
    target: tl.tensor, row_shift: tl.tensor, row_others: tl.tensor, row_scale: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, LOADS: tl.constexpr, STORES: tl.constexpr,
    ALIGN: tl.constexpr, PERSISTENT: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    """G = scale * slope * (-others at the target, exp((score - shift) * coldness) elsewhere).

    A program owns BLOCK_N x BLOCK_V tiles. It reads X, W and four numbers a token, and writes G.
    """
    STRIP: tl.constexpr = BLOCK_V // PARTS
    token_blocks, word_blocks = tl.cdiv(N, BLOCK_N), tl.cdiv(V, BLOCK_V)
    for turn in tl.range(turns(token_blocks * word_blocks, PERSISTENT), flatten=PERSISTENT):
        token_block, word_block = locate(turn, token_blocks, word_blocks)
        n0, v0 = token_block * BLOCK_N, word_block * BLOCK_V
        product = product_tile(
            x, w, n0, v0, N, V, x_row, x_step, w_row, w_step,
            D, BLOCK_N, BLOCK_V, BLOCK_D, PRECISION, LOADS, ALIGN,
        )  # fmt: skip
        n, v = indices(n0, BLOCK_N), indices(v0, BLOCK_V)
        biased = strips(product + load_bias(bias, bias_step, v, v < V)[None, :], PARTS)
        column = (tl.load(target + n, n < N, -1) - offset - v0).to(tl.int32)[:, None]
        shift = tl.load(row_shift + n, n < N, 0.0)[:, None]
        others = tl.load(row_others + n, n < N, 0.0)[:, None]
        scale = tl.load(row_scale + n, n < N, 0.0)[:, None]
        for part in tl.static_range(PARTS):
            score = scores_of(biased[part], V - v0 - part * STRIP, softcap, QUICK)
            # No term exceeds its sum, unless a huge score was rounded otherwise the first time.
            values = tl.minimum(tl.exp2((score - shift) * (coldness * LOG2_E)), others)
            hit = tl.arange(0, STRIP)[None, :] == column - part * STRIP
            values = times_slope(tl.where(hit, -others, values), score, softcap)
            values = tl.where(scale == 0.0, 0.0, values * scale)
            store_strip(out, values, n0, v0 + part * STRIP, N, width, out_row, STORES)


def loss_gradient(head: Head, target: Tensor, totals: Totals, scale: Tensor, out: Tensor) -> None:
    """Fill `out` with the gradient of the products. A token whose scale is 0 gets exact zeros."""
    tile = tile_for(head)
    launch_tiles(_loss_gradient, head, tile, out, target, totals.shift, totals.others, scale)
