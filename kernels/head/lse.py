"""One read of the weight that finds each token's normaliser, and can draw a class on the way.

Each subtile of classes is reduced in the matmul's epilogue to its mass and to one candidate,
drawn within the subtile. Drawing a subtile by its mass then gives an exact sample, and no logit was
written. Sampling in the epilogue is the idea of FlashSampling, which draws Gumbel noise for every
class. Two uniform numbers for each token do the same here, since every subtile can use the
same one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, draw, indices
from nlm.kernels.head import operands
from nlm.kernels.head.logits import (
    LOWEST,
    biased_subtiles,
    capped_logits,
    matmul_tile,
    store_subtile,
    tile_coordinates,
    tiles_per_program,
)
from nlm.kernels.head.operands import Head, Randomness, RowStats
from nlm.kernels.head.tiling import launch_tiles, tile_for
from nlm.kernels.runtime.launch import cdiv, launch, power_of_two

MAX_LOGIT_SCALE = tl.constexpr(operands.MAX_LOGIT_SCALE)


@triton.jit
def _logit_scale_of(
    logit_scale: tl.tensor, temperature: tl.tensor, n: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if temperature is not None:
        logit_scale = logit_scale / tl.load(temperature + n, inside, 1.0)
    return tl.minimum(logit_scale, MAX_LOGIT_SCALE)


@triton.jit
def _draw_or_top(mass: tl.tensor, at_top: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """`draw`, except that a negative uniform takes the first column `at_top`."""
    return draw(tl.where(uniform < 0.0, at_top.to(tl.float32), mass), uniform)


@triton.jit(do_not_specialize=["N", "offset"])
def nlm_lse_partials(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor, stride_wd: tl.tensor,
    stride_bias: tl.tensor, stride_out: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor,
    uniform: tl.tensor, temperature: tl.tensor, maxima: tl.tensor, sums: tl.tensor,
    sample_ids: tl.tensor, sample_logits: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
    NUM_SUBTILES: tl.constexpr, PRECISION: tl.constexpr, TMA_LOADS: tl.constexpr,
    TMA_STORES: tl.constexpr, ALIGN: tl.constexpr, PERSISTENT: tl.constexpr,
    FAST_TANH: tl.constexpr,
) -> None:  # fmt: skip
    """For each subtile, its highest logit, Σ exp((logit - that) * logit_scale), and a candidate.

    A program owns BLOCK_N x BLOCK_V tiles. It reads X and W, and writes up to four numbers for each
    row of a subtile. The logits themselves reach memory only if `out` is given.
    """
    SUBTILE: tl.constexpr = BLOCK_V // NUM_SUBTILES
    token_blocks, vocab_blocks = tl.cdiv(N, BLOCK_N), tl.cdiv(V, BLOCK_V)
    for tile_index in tl.range(
        tiles_per_program(token_blocks * vocab_blocks, PERSISTENT), flatten=PERSISTENT
    ):
        token_block, vocab_block = tile_coordinates(tile_index, token_blocks, vocab_blocks)
        n0, v0 = token_block * BLOCK_N, vocab_block * BLOCK_V
        acc = matmul_tile(
            x, w, n0, v0, N, V, stride_xn, stride_xd, stride_wv, stride_wd,
            D, BLOCK_N, BLOCK_V, BLOCK_D, PRECISION, TMA_LOADS, ALIGN,
        )  # fmt: skip
        n = indices(n0, BLOCK_N)
        biased = biased_subtiles(acc, bias, stride_bias, v0, V, NUM_SUBTILES)
        rate = _logit_scale_of(logit_scale, temperature, n[:, None], (n < N)[:, None]) * LOG2_E
        for i in tl.static_range(NUM_SUBTILES):
            start = v0 + i * SUBTILE
            index, inside = n * tl.cdiv(V, SUBTILE) + start // SUBTILE, (n < N) & (start < V)
            logit = capped_logits(biased[i], V - start, bias, softcap, FAST_TANH)
            if out is not None:
                store_subtile(out, logit, n0, start, N, width, stride_out, TMA_STORES)
            max_logit = tl.maximum(tl.max(logit, 1), LOWEST)
            mass = tl.exp2((logit - max_logit[:, None]) * rate)
            tl.store(maxima + index, max_logit, inside)
            tl.store(sums + index, tl.sum(mass, 1), inside)
            if uniform is not None:
                first = tl.load(uniform + 3 * n, n < N, 0.0)[:, None]
                column = _draw_or_top(mass, logit == max_logit[:, None], first)
                hit = tl.arange(0, SUBTILE)[None, :] == column[:, None]
                tl.store(sample_ids + index, offset + start + column, inside)
                tl.store(sample_logits + index, tl.sum(tl.where(hit, logit, 0.0), 1), inside)


@triton.jit(do_not_specialize=["count"])
def nlm_lse_reduce(
    maxima: tl.tensor, sums: tl.tensor, sample_ids: tl.tensor, sample_logits: tl.tensor,
    uniform: tl.tensor, temperature: tl.tensor, row_logit_scale: tl.tensor, shift: tl.tensor,
    log_total: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, count: tl.tensor,
    logit_scale: tl.tensor, MAX_SUBTILES: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the subtiles, and draw one of their candidates. A program owns one token."""
    n, lane = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SUBTILES)[None, :]
    logit_scale = _logit_scale_of(logit_scale, temperature, n, n >= 0)
    max_logit = tl.load(maxima + n * count + lane, lane < count, LOWEST)
    top = tl.max(max_logit)
    mass = tl.load(sums + n * count + lane, lane < count, 0.0)
    mass *= tl.exp2((max_logit - top) * (logit_scale * LOG2_E))
    total = tl.sum(mass)
    tl.store(row_logit_scale + n, logit_scale)
    tl.store(shift + n, top)
    tl.store(log_total + n, tl.log(total))
    if uniform is not None:
        second = tl.where(tl.load(uniform + 3 * n) < 0.0, -1.0, tl.load(uniform + 3 * n + 1))
        index = n * count + tl.max(_draw_or_top(mass, (max_logit == top) & (mass > 0.0), second))
        logprob = (tl.load(sample_logits + index) - top) * logit_scale - tl.log(total)
        tl.store(tokens + n, tl.where(total > 0.0, tl.load(sample_ids + index), -1))
        tl.store(logprobs + n, logprob)


def lse_forward(head: Head, randomness: Randomness | None, out: Tensor | None) -> RowStats:
    """Each token's log-sum-exp. With `randomness` it also samples, and `out` takes the logits."""
    tile, device = tile_for(head), head.x.device
    width = tile.block_n // tile.epilogue_subtiles
    N, count = head.x.shape[0], cdiv(head.weight.shape[0], width)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    maxima, sums = empty(N, count), empty(N, count)
    candidates = (
        (empty(N, count, dtype=torch.int32), empty(N, count)) if randomness else (None, None)
    )
    random_inputs = randomness or (None, None)
    launch_tiles(nlm_lse_partials, head, tile, out, *random_inputs, maxima, sums, *candidates)
    stats = RowStats(
        maxima, width, empty(N), empty(N), empty(N), empty(N, dtype=torch.int64), empty(N)
    )
    launch(
        nlm_lse_reduce, (N,), device,
        maxima, sums, *candidates, *random_inputs, *stats[2:], count, head.logit_scale,
        MAX_SUBTILES=power_of_two(count, least=256), num_warps=8,
    )  # fmt: skip
    return stats
