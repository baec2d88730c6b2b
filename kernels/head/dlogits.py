"""A block of the logits' gradient from a `DLogits`, with logits that are recomputed or stored."""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head import operands
from nlm.kernels.head.logits import (
    MIN_LOG,
    biased_subtiles,
    capped_logits,
    matmul_tile,
    store_subtile,
    tile_coordinates,
    tiles_per_program,
    times_slope,
)
from nlm.kernels.head.operands import DLogits, Head, StoredLogits
from nlm.kernels.head.tiling import cublas_slices, launch_tiles, padded, tile_for
from nlm.kernels.runtime.launch import cdiv, launch

SHARED = tl.constexpr(operands.ROW_ALIGNMENT)  # classes that have one base
BASES = 64  # that a program of `nlm_dlogits_from_stored` takes
IDS = 256


@triton.jit
def _dlogits(
    d: tl.tensor, logit: tl.tensor, n: tl.tensor, v: tl.tensor, N: tl.tensor, V: tl.tensor,
    active: tl.tensor, max_exp: tl.tensor, scale: tl.tensor, entropy_scale: tl.tensor,
    smoothing: tl.tensor, smoothing_weight: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The formula of `DLogits`, for tokens `n` and classes `v` that broadcast against `d`."""
    factor = tl.load(scale + n, n < N, 0.0)
    if entropy_scale is not None:
        factor += tl.load(entropy_scale + n, n < N, 0.0) * tl.maximum(d, MIN_LOG)
    # No term exceeds its sum, unless a huge logit was rounded otherwise the first time.
    values = tl.minimum(tl.exp2(d * LOG2_E), tl.load(max_exp + n, n < N, 0.0)) * factor
    if smoothing is not None:
        values -= tl.load(smoothing + n, n < N, 0.0) * tl.load(smoothing_weight + v, v < V, 0.0)
    return tl.where(
        tl.load(active + n, n < N, 0.0) == 0.0, 0.0, times_slope(values, logit, softcap)
    )


@triton.jit(do_not_specialize=["N", "offset"])
def nlm_dlogits_recompute(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.tensor, V: tl.tensor, width: tl.tensor, offset: tl.tensor,
    stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor, stride_wd: tl.tensor,
    stride_bias: tl.tensor, stride_out: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor,
    active: tl.tensor, row_shift: tl.tensor, max_exp: tl.tensor, scale: tl.tensor,
    entropy_scale: tl.tensor, smoothing: tl.tensor, smoothing_weight: tl.tensor, D: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr, NUM_SUBTILES: tl.constexpr,
    PRECISION: tl.constexpr, TMA_LOADS: tl.constexpr, TMA_STORES: tl.constexpr, ALIGN: tl.constexpr,
    PERSISTENT: tl.constexpr, FAST_TANH: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK_N x BLOCK_V tiles. It reads X, W and a `DLogits`, and writes G."""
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
        n = indices(n0, BLOCK_N)[:, None]
        biased = biased_subtiles(acc, bias, stride_bias, v0, V, NUM_SUBTILES)
        shift = tl.load(row_shift + n, n < N, 0.0)
        for i in tl.static_range(NUM_SUBTILES):
            start = v0 + i * SUBTILE
            logit = capped_logits(biased[i], V - start, bias, softcap, FAST_TANH)
            values = _dlogits(
                (logit - shift) * logit_scale, logit, n, start + tl.arange(0, SUBTILE)[None, :], N,
                V, active, max_exp, scale, entropy_scale, smoothing, smoothing_weight, softcap,
            )  # fmt: skip
            store_subtile(out, values, n0, start, N, width, stride_out, TMA_STORES)


@triton.jit(do_not_specialize=["N", "spans", "stride_bases"])
def nlm_dlogits_from_stored(
    stored: tl.tensor, bases: tl.tensor, out: tl.tensor, N: tl.tensor, V: tl.tensor,
    spans: tl.tensor, stride_stored: tl.tensor, stride_bases: tl.tensor, stride_out: tl.tensor,
    logit_scale: tl.tensor, softcap: tl.tensor,
    active: tl.tensor, row_shift: tl.tensor, max_exp: tl.tensor, scale: tl.tensor,
    entropy_scale: tl.tensor, smoothing: tl.tensor, smoothing_weight: tl.tensor,
    BASES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BASES * SHARED classes of one token. It reads their logits, and writes G."""
    n = (tl.program_id(0) // spans).to(tl.int64)
    group = tl.program_id(0) % spans * BASES + tl.arange(0, BASES)[:, None]
    v, inside = group * SHARED + tl.arange(0, SHARED)[None, :], group * SHARED < V
    base = tl.load(bases + n * stride_bases + group, inside, 0.0)
    log = tl.load(stored + n * stride_stored + v, inside, 0.0).to(tl.float32)
    values = _dlogits(
        log + (base - tl.load(row_shift + n)) * logit_scale, base + log * (1.0 / logit_scale), n, v,
        N, V, active, max_exp, scale, entropy_scale, smoothing, smoothing_weight, softcap,
    )  # fmt: skip
    tl.store(out + n * stride_out + v, values, inside)


@triton.jit(do_not_specialize=["N", "K", "V", "offset"])
def nlm_scatter_ids(
    out: tl.tensor, ids: tl.tensor, values: tl.tensor, N: tl.tensor, K: tl.tensor, V: tl.tensor,
    offset: tl.tensor, stride_out: tl.tensor, IDS: tl.constexpr,
) -> None:  # fmt: skip
    """out[n, ids[n, k]] = values[n, k]. A program owns IDS ids."""
    entry = indices(tl.program_id(0).to(tl.int64) * IDS, IDS)
    n = entry // K
    v = tl.load(ids + entry, n < N, -1) - offset
    here = (v >= 0) & (v < V)
    tl.store(out + n * stride_out + v, tl.load(values + entry, here), here)


def _numbers(head: Head, dlogits: DLogits) -> tuple[Tensor | None, ...]:
    words = None if dlogits.smoothing_weight is None else dlogits.smoothing_weight[head.offset :]
    return (
        dlogits.active,
        dlogits.shift,
        dlogits.max_exp,
        dlogits.scale,
        dlogits.entropy_scale,
        dlogits.smoothing,
        words,
    )


def dlogits_recompute(head: Head, dlogits: DLogits, out: Tensor) -> None:
    """Fill `out` with the formula of `DLogits`. `scatter_ids` then sets the entries at its ids."""
    tile, parts = tile_for(head), [(head, out)]
    if tile.by_cublas:
        parts = [(head.vocab_slice(each), padded(out, each)) for each in cublas_slices(head)]
    for part, into in parts:
        launch_tiles(nlm_dlogits_recompute, part, tile, into, *_numbers(part, dlogits))


def dlogits_from_stored(head: Head, stored: StoredLogits, dlogits: DLogits, out: Tensor) -> None:
    """The same from stored logits, whose memory `out` may share."""
    N, V = len(out), len(head.weight)
    spans = cdiv(V, BASES * operands.ROW_ALIGNMENT)
    launch(
        nlm_dlogits_from_stored, (N * spans,), out.device,
        *stored, out, N, V, spans, stored.values.stride(0), stored.bases.stride(0), out.stride(0),
        head.logit_scale, head.softcap, *_numbers(head, dlogits), BASES=BASES, num_warps=8,
    )  # fmt: skip


def scatter_ids(head: Head, ids: Tensor, values: Tensor, out: Tensor) -> None:
    """Write the contiguous (N, K) `values` into `out`, at those `ids` that are the head's
    classes."""
    N, K = ids.shape
    launch(
        nlm_scatter_ids, (cdiv(N * K, IDS),), out.device,
        out, ids, values, N, K, len(head.weight), head.offset, out.stride(0), IDS=IDS,
    )  # fmt: skip
