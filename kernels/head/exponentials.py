"""The head's forward kernel: the logits' matmul, with the softmax statistics in its epilogue.

The logits never reach memory. What does is their exponentials, in a form that is already the
gradient of the loss up to one factor for each token, so backward is two plain matmuls.

When cuBLAS does the loss's matmul, the same kernel reads a block of float32 logits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head import operands
from nlm.kernels.head.logits import (
    LOWEST,
    biased_subtiles,
    cap,
    capped_logits,
    matmul_tile,
    store_subtile,
    tile_coordinates,
    tiles_per_program,
    times_slope,
)
from nlm.kernels.head.operands import Epilogue, Head, Partials
from nlm.kernels.head.tiling import cublas_slices, launch_tiles, padded, tile_for
from nlm.kernels.runtime.launch import cdiv

HEADROOM = tl.constexpr(operands.HEADROOM)


@triton.jit
def _first(hits: tl.tensor) -> tl.tensor:
    """Each row's first true column, or one far past its end. It too goes by eights."""
    EIGHTS: tl.constexpr = hits.shape[1] // 8
    starts = tl.arange(0, EIGHTS)[None, :, None] * 8
    start = tl.min(tl.where(tl.reshape(hits, hits.shape[0], EIGHTS, 8), starts, 2**20), 1)
    return tl.min(start + tl.arange(0, 8)[None, :], 1)


@triton.jit(do_not_specialize=["N", "offset", "stride_partials"])
def nlm_exponentials(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor, stride_wd: tl.tensor,
    stride_bias: tl.tensor, stride_out: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor,
    target: tl.tensor, target_shift: tl.tensor, smoothing_weight: tl.tensor, shifts: tl.tensor,
    sums: tl.tensor, maxima: tl.tensor, argmaxes: tl.tensor, moments: tl.tensor,
    weighted: tl.tensor, stride_partials: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr, NUM_SUBTILES: tl.constexpr, PRECISION: tl.constexpr,
    TMA_LOADS: tl.constexpr, TMA_STORES: tl.constexpr, ALIGN: tl.constexpr,
    PERSISTENT: tl.constexpr, FAST_TANH: tl.constexpr, LOG: tl.constexpr, EVEN_V: tl.constexpr,
) -> None:  # fmt: skip
    """E = exp((logit - shift) * logit_scale), and its sum along each row of each tile.

    A program owns BLOCK_N x BLOCK_V tiles. It reads X and W, and writes E (its logarithm with LOG,
    nothing if `out` is None) and the partials that are not None for each row of the tile.

    Without an anchor the shift is the tile's own row maximum. With one it is the anchor, the same
    in every tile, unless the maximum is more than HEADROOM above that.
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
        if target is not None:
            column = (tl.load(target + n, n < N, -1) - offset - v0).to(tl.int32)[:, None]

        logits = ()
        row_max = tl.full((BLOCK_N,), LOWEST, tl.float32)
        mean = tl.zeros((BLOCK_N,), tl.float32)
        lane = tl.arange(0, SUBTILE)
        for i in tl.static_range(NUM_SUBTILES):
            if EVEN_V:  # no tile has an edge to mask
                logit = cap(biased[i], softcap, FAST_TANH)
            else:
                logit = capped_logits(biased[i], V - v0 - i * SUBTILE, bias, softcap, FAST_TANH)
            if smoothing_weight is not None:
                vocab_id = v0 + i * SUBTILE + lane
                finite = cap(biased[i], softcap, FAST_TANH)
                if bias is not None and softcap is None:
                    finite = tl.where((vocab_id < V)[None, :], finite, 0.0)
                mean += tl.sum(
                    finite * tl.load(smoothing_weight + vocab_id, vocab_id < V, 0.0)[None, :], 1
                )
            if target is not None:
                # The eights are constants to a thread, where whole columns would take registers.
                own = (i * SUBTILE + lane // 8 * 8)[None, :] == column - (lane % 8)[None, :]
                logit = tl.where(own, -float("inf"), logit)
            row_max = tl.maximum(row_max, tl.max(logit, 1))
            logits += (logit,)
        index = n * stride_partials + vocab_block
        if smoothing_weight is not None:
            tl.store(weighted + index, mean, n < N)
        if maxima is not None:
            argmax = tl.full((BLOCK_N,), BLOCK_V, tl.int32)
            for i in tl.static_range(NUM_SUBTILES):
                argmax = tl.minimum(argmax, i * SUBTILE + _first(logits[i] == row_max[:, None]))
            tl.store(maxima + index, row_max, n < N)
            tl.store(argmaxes + index, offset + tl.minimum(v0 + argmax, V - 1), n < N)

        shift = row_max
        if target_shift is not None:
            usual = tl.maximum(tl.load(target_shift + n, n < N, 0.0), LOWEST)
            shift = tl.where((row_max - usual) * logit_scale > HEADROOM, row_max, usual)

        total, moment = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
        for i in tl.static_range(NUM_SUBTILES):
            below = logits[i] - shift[:, None]
            values = tl.exp2(below * (logit_scale * LOG2_E))
            total += tl.sum(values, 1)
            if maxima is not None:
                moment += tl.sum(values * tl.maximum(logits[i] - row_max[:, None], LOWEST), 1)
            if out is not None:
                if LOG:
                    values = below * logit_scale
                    if target is not None and softcap is not None:
                        # Where the cap is flat the gradient is 0, which a rounded log would miss.
                        values = tl.where(tl.abs(logits[i]) == 1.0, -float("inf"), values)
                elif target is not None:
                    values = times_slope(values, logits[i], softcap)
                store_subtile(out, values, n0, v0 + i * SUBTILE, N, width, stride_out, TMA_STORES)

        tl.store(shifts + index, shift, n < N)
        tl.store(sums + index, total, n < N)
        if maxima is not None:
            tl.store(moments + index, moment, n < N)


def exponentials(
    head: Head,
    target: Tensor | None,
    target_logit: Tensor | None,
    out: Tensor | None,
    epilogue: Epilogue,
) -> Partials:
    """Sum each token's exponentials by vocabulary tile, and store them in `out` if it is given.

    With a target, stored exponentials are shifted by its logit and multiplied by the cap's slope.
    They are zero at the target and in any padding of `out`. A negative target marks an ignored
    token.
    """
    tile, device, V = tile_for(head), head.x.device, head.weight.shape[0]
    shape = (head.x.shape[0], cdiv(V, tile.block_n))

    def partial(wanted: bool = True, dtype: torch.dtype = torch.float32) -> Any:
        return torch.empty(shape, dtype=dtype, device=device) if wanted else None

    logits, statistics, smoothing_weight = epilogue
    partials = Partials(
        partial(), partial(), tile.block_n, maxima=partial(statistics),
        argmaxes=partial(statistics, torch.int32), moments=partial(statistics),
        weighted=partial(smoothing_weight is not None),
    )  # fmt: skip
    for columns in cublas_slices(head) if tile.by_cublas else [None]:
        part, into, weight, sums = head, out, smoothing_weight, partials
        if columns is not None:
            part, sums = head.vocab_slice(columns), partials.vocab_slice(columns)
            into = None if out is None else padded(out, columns)
            weight = None if weight is None else weight[columns]
        launch_tiles(
            nlm_exponentials, part, tile, into, target, None if logits else target_logit, weight,
            sums.shifts, sums.sums, sums.maxima, sums.argmaxes, sums.moments, sums.weighted,
            sums.sums.stride(0), LOG=logits,
            # Without a cap, Triton 3.9 spends more on keeping the target's mask than on the edge's.
            EVEN_V=head.softcap is not None and len(part.weight) % tile.block_n == 0,
        )  # fmt: skip
    return partials
