"""One read of the weight that finds each token's normaliser, and can draw a word on the way.

Each strip of words is reduced in the product's epilogue to its mass and to one candidate, drawn
within the strip. Drawing a strip by its mass then gives an exact sample, and no logit was written.
Sampling in the epilogue is the idea of FlashSampling, which draws Gumbel noise for every word.
Two uniform numbers for each token do the same here, since every strip can use the same one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, draw, indices
from nlm.kernels.head import operands
from nlm.kernels.head.operands import Draws, Head, Survey
from nlm.kernels.head.scores import (
    LOWEST,
    biased_strips,
    locate,
    product_tile,
    scores_of,
    store_strip,
    turns,
)
from nlm.kernels.head.tiling import launch_tiles, tile_for
from nlm.kernels.runtime.launch import count_tiles, launch, power_of_two

COLDEST = tl.constexpr(operands.COLDEST)


@triton.jit
def _coldness_of(
    coldness: tl.tensor, temperature: tl.tensor, n: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if temperature is not None:
        coldness = coldness / tl.load(temperature + n, inside, 1.0)
    return tl.minimum(coldness, COLDEST)


@triton.jit
def _draw_or_top(mass: tl.tensor, at_top: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """`draw`, except that a negative uniform takes the first column `at_top`."""
    return draw(tl.where(uniform < 0.0, at_top.to(tl.float32), mass), uniform)


@triton.jit(do_not_specialize=["N", "offset"])
def nlm_survey(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, w_row: tl.tensor, w_step: tl.tensor,
    bias_step: tl.tensor, out_row: tl.tensor, coldness: tl.tensor, softcap: tl.tensor,
    uniform: tl.tensor, temperature: tl.tensor, peaks: tl.tensor, sums: tl.tensor,
    words: tl.tensor, word_scores: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, LOADS: tl.constexpr, STORES: tl.constexpr,
    ALIGN: tl.constexpr, PERSISTENT: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    """For each strip, its highest score, Σ exp((score - that) * coldness), and a candidate.

    A program owns BLOCK_N x BLOCK_V tiles. It reads X and W, and writes up to four numbers for each
    row of a strip. The scores themselves reach memory only if `out` is given.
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
        n = indices(n0, BLOCK_N)
        biased = biased_strips(product, bias, bias_step, v0, V, PARTS)
        rate = _coldness_of(coldness, temperature, n[:, None], (n < N)[:, None]) * LOG2_E
        for part in tl.static_range(PARTS):
            start = v0 + part * STRIP
            slot, inside = n * tl.cdiv(V, STRIP) + start // STRIP, (n < N) & (start < V)
            score = scores_of(biased[part], V - start, bias, softcap, QUICK)
            if out is not None:
                store_strip(out, score, n0, start, N, width, out_row, STORES)
            peak = tl.maximum(tl.max(score, 1), LOWEST)
            mass = tl.exp2((score - peak[:, None]) * rate)
            tl.store(peaks + slot, peak, inside)
            tl.store(sums + slot, tl.sum(mass, 1), inside)
            if uniform is not None:
                first = tl.load(uniform + 3 * n, n < N, 0.0)[:, None]
                column = _draw_or_top(mass, score == peak[:, None], first)
                hit = tl.arange(0, STRIP)[None, :] == column[:, None]
                tl.store(words + slot, offset + start + column, inside)
                tl.store(word_scores + slot, tl.sum(tl.where(hit, score, 0.0), 1), inside)


@triton.jit(do_not_specialize=["count"])
def nlm_conclude(
    peaks: tl.tensor, sums: tl.tensor, words: tl.tensor, word_scores: tl.tensor,
    uniform: tl.tensor, temperature: tl.tensor, row_coldness: tl.tensor, shift: tl.tensor,
    log_total: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, count: tl.tensor,
    coldness: tl.tensor, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the strips, and draw one of their candidates. A program owns one token."""
    n, lane = tl.program_id(0).to(tl.int64), tl.arange(0, STRIPS)[None, :]
    coldness = _coldness_of(coldness, temperature, n, n >= 0)
    peak = tl.load(peaks + n * count + lane, lane < count, LOWEST)
    top = tl.max(peak)
    mass = tl.load(sums + n * count + lane, lane < count, 0.0)
    mass *= tl.exp2((peak - top) * (coldness * LOG2_E))
    total = tl.sum(mass)
    tl.store(row_coldness + n, coldness)
    tl.store(shift + n, top)
    tl.store(log_total + n, tl.log(total))
    if uniform is not None:
        second = tl.where(tl.load(uniform + 3 * n) < 0.0, -1.0, tl.load(uniform + 3 * n + 1))
        slot = n * count + tl.max(_draw_or_top(mass, (peak == top) & (mass > 0.0), second))
        logprob = (tl.load(word_scores + slot) - top) * coldness - tl.log(total)
        tl.store(tokens + n, tl.where(total > 0.0, tl.load(words + slot), -1))
        tl.store(logprobs + n, logprob)


def survey(head: Head, draws: Draws | None, out: Tensor | None) -> Survey:
    """Normalise each token's logits, sample if there are `draws`, and store the scores in `out`."""
    tile, device = tile_for(head), head.x.device
    width = tile.columns // tile.parts
    N, count = len(head.x), count_tiles(len(head.weight), width)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    peaks, sums = empty(N, count), empty(N, count)
    candidates = (empty(N, count, dtype=torch.int32), empty(N, count)) if draws else (None, None)
    randomness = draws or (None, None)
    launch_tiles(nlm_survey, head, tile, out, *randomness, peaks, sums, *candidates)
    found = Survey(
        peaks, width, empty(N), empty(N), empty(N), empty(N, dtype=torch.int64), empty(N)
    )
    launch(
        nlm_conclude, (N,), device,
        peaks, sums, *candidates, *randomness, *found[2:], count, head.coldness,
        STRIPS=power_of_two(count, least=256), num_warps=8,
    )  # fmt: skip
    return found
