"""The head's forward kernel: the logits' product, with the softmax statistics in its epilogue.

The logits never reach memory. What does is their exponentials, in a form that is already the
gradient of the loss up to one factor for each token, so backward is two plain products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head import operands
from nlm.kernels.head.operands import Extras, Head, Partials
from nlm.kernels.head.scores import (
    LOWEST,
    biased_strips,
    cap,
    locate,
    product_tile,
    scores_of,
    store_strip,
    times_slope,
    turns,
)
from nlm.kernels.head.tiling import launch_tiles, tile_for
from nlm.kernels.runtime.launch import count_tiles

HEADROOM = tl.constexpr(operands.HEADROOM)


@triton.jit
def _first(hits: tl.tensor) -> tl.tensor:
    """Each row's first true column, or one far past its end. It too goes by eights."""
    EIGHTS: tl.constexpr = hits.shape[1] // 8
    starts = tl.arange(0, EIGHTS)[None, :, None] * 8
    start = tl.min(tl.where(tl.reshape(hits, hits.shape[0], EIGHTS, 8), starts, 2**20), 1)
    return tl.min(start + tl.arange(0, 8)[None, :], 1)


@triton.jit(do_not_specialize=["N", "offset"])
def nlm_exponentials(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, w_row: tl.tensor, w_step: tl.tensor,
    bias_step: tl.tensor, out_row: tl.tensor, coldness: tl.tensor, softcap: tl.tensor,
    target: tl.tensor, anchor: tl.tensor, word_weight: tl.tensor, shifts: tl.tensor,
    sums: tl.tensor, peaks: tl.tensor, places: tl.tensor, moments: tl.tensor, weighted: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, LOADS: tl.constexpr, STORES: tl.constexpr,
    ALIGN: tl.constexpr, PERSISTENT: tl.constexpr, QUICK: tl.constexpr, LOG: tl.constexpr,
) -> None:  # fmt: skip
    """E = exp((score - shift) * coldness), and its sum along each row of each tile.

    A program owns BLOCK_N x BLOCK_V tiles. It reads X and W, and writes E (its logarithm with LOG,
    nothing if `out` is None) and the partials that are not None for each row of the tile.

    Without an anchor the shift is the tile's own row maximum. With one it is the anchor, the same
    in every tile, unless the maximum is more than HEADROOM above that.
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
        if target is not None:
            column = (tl.load(target + n, n < N, -1) - offset - v0).to(tl.int32)[:, None]

        scores = ()
        highest = tl.full((BLOCK_N,), LOWEST, tl.float32)
        mean = tl.zeros((BLOCK_N,), tl.float32)
        lane = tl.arange(0, STRIP)
        for part in tl.static_range(PARTS):
            score = scores_of(biased[part], V - v0 - part * STRIP, bias, softcap, QUICK)
            if word_weight is not None:
                word = v0 + part * STRIP + lane
                finite = cap(biased[part], softcap, QUICK)
                if bias is not None and softcap is None:
                    finite = tl.where((word < V)[None, :], finite, 0.0)
                mean += tl.sum(finite * tl.load(word_weight + word, word < V, 0.0)[None, :], 1)
            if target is not None:
                # The eights are constants to a thread, where whole columns would take registers.
                own = (part * STRIP + lane // 8 * 8)[None, :] == column - (lane % 8)[None, :]
                score = tl.where(own, -float("inf"), score)
            highest = tl.maximum(highest, tl.max(score, 1))
            scores += (score,)
        slot = n * word_blocks + word_block
        if word_weight is not None:
            tl.store(weighted + slot, mean, n < N)
        if peaks is not None:
            place = tl.full((BLOCK_N,), BLOCK_V, tl.int32)
            for part in tl.static_range(PARTS):
                place = tl.minimum(place, part * STRIP + _first(scores[part] == highest[:, None]))
            tl.store(peaks + slot, highest, n < N)
            tl.store(places + slot, offset + tl.minimum(v0 + place, V - 1), n < N)

        shift = highest
        if anchor is not None:
            usual = tl.maximum(tl.load(anchor + n, n < N, 0.0), LOWEST)
            shift = tl.where((highest - usual) * coldness > HEADROOM, highest, usual)

        total, moment = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
        for part in tl.static_range(PARTS):
            below = scores[part] - shift[:, None]
            values = tl.exp2(below * (coldness * LOG2_E))
            total += tl.sum(values, 1)
            if peaks is not None:
                moment += tl.sum(values * tl.maximum(scores[part] - highest[:, None], LOWEST), 1)
            if out is not None:
                if LOG:
                    values = below * coldness
                    if target is not None and softcap is not None:
                        # Where the cap is flat the gradient is 0, which a rounded log would miss.
                        values = tl.where(tl.abs(scores[part]) == 1.0, -float("inf"), values)
                elif target is not None:
                    values = times_slope(values, scores[part], softcap)
                store_strip(out, values, n0, v0 + part * STRIP, N, width, out_row, STORES)

        tl.store(shifts + slot, shift, n < N)
        tl.store(sums + slot, total, n < N)
        if peaks is not None:
            tl.store(moments + slot, moment, n < N)


def exponentials(
    head: Head,
    target: Tensor | None,
    target_score: Tensor | None,
    out: Tensor | None,
    extras: Extras,
) -> Partials:
    """Sum each token's exponentials by vocabulary tile, and store them in `out` if it is given.

    With a target, stored exponentials are shifted by its score and multiplied by the cap's slope.
    They are zero at the target and in any padding of `out`. A negative target marks an ignored
    token.
    """
    tile = tile_for(head)
    shape = (len(head.x), count_tiles(len(head.weight), tile.columns))

    def partial(dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=head.x.device)

    partials = Partials(partial(), partial(), tile.columns)
    if extras.statistics:
        partials = partials._replace(
            peaks=partial(), places=partial(torch.int32), moments=partial()
        )
    if extras.word_weight is not None:
        partials = partials._replace(weighted=partial())
    launch_tiles(
        nlm_exponentials, head, tile, out, target, None if extras.log else target_score,
        extras.word_weight, partials.shifts, partials.sums, partials.peaks, partials.places,
        partials.moments, partials.weighted, LOG=extras.log,
    )  # fmt: skip
    return partials
