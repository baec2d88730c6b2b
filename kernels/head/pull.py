"""A block of the products' gradient from a `Pull`, with scores that are recomputed or stored."""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head import operands
from nlm.kernels.head.operands import Head, Logs, Pull
from nlm.kernels.head.scores import (
    VANISHING,
    biased_strips,
    locate,
    product_tile,
    scores_of,
    store_strip,
    times_slope,
    turns,
)
from nlm.kernels.head.tiling import launch_tiles, tile_for
from nlm.kernels.runtime.launch import count_tiles, launch

SHARED = tl.constexpr(operands.ROW_ALIGNMENT)  # words that have one base
BASES = 64  # that a program of `nlm_stored_gradient` takes
IDS = 256


@triton.jit
def _pulled(
    d: tl.tensor, score: tl.tensor, n: tl.tensor, v: tl.tensor, N: tl.tensor, V: tl.tensor,
    live: tl.tensor, ceiling: tl.tensor, scale: tl.tensor, tilt: tl.tensor, floor: tl.tensor,
    word_weight: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The formula of `Pull`, for tokens `n` and words `v` that broadcast against `d`."""
    factor = tl.load(scale + n, n < N, 0.0)
    if tilt is not None:
        factor += tl.load(tilt + n, n < N, 0.0) * tl.maximum(d, VANISHING)
    # No term exceeds its sum, unless a huge score was rounded otherwise the first time.
    values = tl.minimum(tl.exp2(d * LOG2_E), tl.load(ceiling + n, n < N, 0.0)) * factor
    if floor is not None:
        values -= tl.load(floor + n, n < N, 0.0) * tl.load(word_weight + v, v < V, 0.0)
    return tl.where(tl.load(live + n, n < N, 0.0) == 0.0, 0.0, times_slope(values, score, softcap))


@triton.jit(do_not_specialize=["N", "offset"])
def nlm_recomputed_gradient(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, w_row: tl.tensor, w_step: tl.tensor,
    bias_step: tl.tensor, out_row: tl.tensor, coldness: tl.tensor, softcap: tl.tensor,
    live: tl.tensor, row_shift: tl.tensor, ceiling: tl.tensor, scale: tl.tensor, tilt: tl.tensor,
    floor: tl.tensor, word_weight: tl.tensor,
    D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
    PARTS: tl.constexpr, PRECISION: tl.constexpr, LOADS: tl.constexpr, STORES: tl.constexpr,
    ALIGN: tl.constexpr, PERSISTENT: tl.constexpr, QUICK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK_N x BLOCK_V tiles. It reads X, W and the pull, and writes G."""
    STRIP: tl.constexpr = BLOCK_V // PARTS
    token_blocks, word_blocks = tl.cdiv(N, BLOCK_N), tl.cdiv(V, BLOCK_V)
    for turn in tl.range(turns(token_blocks * word_blocks, PERSISTENT), flatten=PERSISTENT):
        token_block, word_block = locate(turn, token_blocks, word_blocks)
        n0, v0 = token_block * BLOCK_N, word_block * BLOCK_V
        product = product_tile(
            x, w, n0, v0, N, V, x_row, x_step, w_row, w_step,
            D, BLOCK_N, BLOCK_V, BLOCK_D, PRECISION, LOADS, ALIGN,
        )  # fmt: skip
        n = indices(n0, BLOCK_N)[:, None]
        biased = biased_strips(product, bias, bias_step, v0, V, PARTS)
        shift = tl.load(row_shift + n, n < N, 0.0)
        for part in tl.static_range(PARTS):
            start = v0 + part * STRIP
            score = scores_of(biased[part], V - start, bias, softcap, QUICK)
            values = _pulled(
                (score - shift) * coldness, score, n, start + tl.arange(0, STRIP)[None, :], N, V,
                live, ceiling, scale, tilt, floor, word_weight, softcap,
            )  # fmt: skip
            store_strip(out, values, n0, start, N, width, out_row, STORES)


@triton.jit(do_not_specialize=["N", "spans", "bases_row"])
def nlm_stored_gradient(
    logs: tl.tensor, bases: tl.tensor, out: tl.tensor, N: tl.tensor, V: tl.tensor,
    spans: tl.tensor, logs_row: tl.tensor, bases_row: tl.tensor, out_row: tl.tensor,
    coldness: tl.tensor, softcap: tl.tensor,
    live: tl.tensor, row_shift: tl.tensor, ceiling: tl.tensor, scale: tl.tensor, tilt: tl.tensor,
    floor: tl.tensor, word_weight: tl.tensor, BASES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BASES * SHARED words of one token. It reads their logs, and writes G."""
    n = (tl.program_id(0) // spans).to(tl.int64)
    group = tl.program_id(0) % spans * BASES + tl.arange(0, BASES)[:, None]
    v, inside = group * SHARED + tl.arange(0, SHARED)[None, :], group * SHARED < V
    base = tl.load(bases + n * bases_row + group, inside, 0.0)
    log = tl.load(logs + n * logs_row + v, inside, 0.0).to(tl.float32)
    values = _pulled(
        log + (base - tl.load(row_shift + n)) * coldness, base + log * (1.0 / coldness), n, v, N, V,
        live, ceiling, scale, tilt, floor, word_weight, softcap,
    )  # fmt: skip
    tl.store(out + n * out_row + v, values, inside)


@triton.jit(do_not_specialize=["N", "K", "V", "offset"])
def nlm_place(
    out: tl.tensor, ids: tl.tensor, values: tl.tensor, N: tl.tensor, K: tl.tensor, V: tl.tensor,
    offset: tl.tensor, out_row: tl.tensor, IDS: tl.constexpr,
) -> None:  # fmt: skip
    """out[n, ids[n, k]] = values[n, k]. A program owns IDS ids."""
    entry = indices(tl.program_id(0).to(tl.int64) * IDS, IDS)
    n = entry // K
    v = tl.load(ids + entry, n < N, -1) - offset
    here = (v >= 0) & (v < V)
    tl.store(out + n * out_row + v, tl.load(values + entry, here), here)


def _numbers(head: Head, pull: Pull) -> tuple[Tensor | None, ...]:
    words = None if pull.word_weight is None else pull.word_weight[head.offset :]
    return pull.live, pull.shift, pull.ceiling, pull.scale, pull.tilt, pull.floor, words


def recomputed_gradient(head: Head, pull: Pull, out: Tensor) -> None:
    """Fill `out` with the pull's formula. `place` then sets the entries at its ids."""
    launch_tiles(nlm_recomputed_gradient, head, tile_for(head), out, *_numbers(head, pull))


def stored_gradient(head: Head, logs: Logs, pull: Pull, out: Tensor) -> None:
    """The same from stored scores, whose memory `out` may share."""
    N, V = len(out), len(head.weight)
    spans = count_tiles(V, BASES * operands.ROW_ALIGNMENT)
    launch(
        nlm_stored_gradient, (N * spans,), out.device,
        *logs, out, N, V, spans, logs.values.stride(0), logs.bases.stride(0), out.stride(0),
        head.coldness, head.softcap, *_numbers(head, pull), BASES=BASES, num_warps=8,
    )  # fmt: skip


def place(head: Head, ids: Tensor, values: Tensor, out: Tensor) -> None:
    """Write the contiguous (N, K) `values` into `out`, at those `ids` that are the head's words."""
    N, K = ids.shape
    launch(
        nlm_place, (count_tiles(N * K, IDS),), out.device,
        out, ids, values, N, K, len(head.weight), head.offset, out.stride(0), IDS=IDS,
    )  # fmt: skip
