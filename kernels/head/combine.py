"""From partial sums to a loss, to probabilities, or to each token's entropy and likeliest class."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, log1p
from nlm.kernels.head.exponentials import exponentials
from nlm.kernels.head.logits import LOWEST, MIN_LOG, times_slope
from nlm.kernels.head.operands import Epilogue, Head, Partials, Totals
from nlm.kernels.runtime.launch import cdiv, launch

PARTIALS = tl.constexpr(512)  # read in one step
SPAN = 4096  # stored values rescaled in one step
NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit
def _merge(
    shifts: tl.tensor, sums: tl.tensor, tiles: tl.tensor, logit_scale: tl.tensor, least: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One token's highest shift (or `least`), its lowest, and its whole sum under the highest."""
    lane = tl.arange(0, PARTIALS)
    highs = tl.full((PARTIALS,), LOWEST, tl.float32)
    lows = tl.full((PARTIALS,), float("inf"), tl.float32)
    for start in range(0, tiles, PARTIALS):
        inside = start + lane < tiles
        shift = tl.load(shifts + start + lane, inside, LOWEST)
        highs = tl.maximum(highs, shift)
        lows = tl.where(inside, tl.minimum(lows, shift), lows)
    row_max = tl.maximum(tl.max(highs, 0), least)
    terms = tl.zeros((PARTIALS,), tl.float32)
    for start in range(0, tiles, PARTIALS):
        inside = start + lane < tiles
        below = tl.load(shifts + start + lane, inside, LOWEST) - row_max
        terms += tl.load(sums + start + lane, inside, 0.0) * tl.exp2(below * (logit_scale * LOG2_E))
    return row_max, tl.min(lows, 0), tl.sum(terms, 0)


@triton.jit
def _span(
    shifts: tl.tensor, start: tl.tensor, V: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """SPAN classes from `start`, with one tile to a row, and the shift of each tile."""
    tile = start // WIDTH + tl.arange(0, SPAN // WIDTH)[:, None]
    return tile * WIDTH + tl.arange(0, WIDTH)[None, :], tl.load(
        shifts + tile, tile * WIDTH < V, 0.0
    )


@triton.jit(do_not_specialize=["tiles", "offset"])
def nlm_combine(
    shifts: tl.tensor, sums: tl.tensor, target: tl.tensor, target_logit: tl.tensor,
    stored: tl.tensor, losses: tl.tensor, row_shift: tl.tensor, row_others: tl.tensor,
    row_total: tl.tensor, row_log_total: tl.tensor, tiles: tl.tensor, V: tl.tensor,
    offset: tl.tensor, stride_stored: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """loss = log(others + exp(target's logit - shift)) - (target's logit - shift).

    A program owns one token. It reads the token's partials and writes one entry of `stored`. Only
    where a tile left the usual shift, or an ignored token holds a NaN, does it pass over the row.
    """
    n = tl.program_id(0).to(tl.int64)
    shifts += n * tiles
    vocab_id, logit = tl.load(target + n), tl.load(target_logit + n)
    shift, lowest, others = _merge(shifts, sums + n * tiles, tiles, logit_scale, logit)
    gap = (shift - logit) * logit_scale
    own = tl.exp2(-gap * LOG2_E)
    log_total = log1p(others + (own - 1.0))
    tl.store(losses + n, tl.where(vocab_id < 0, 0.0, gap + log_total))
    tl.store(row_log_total + n, log_total)
    tl.store(row_shift + n, shift)
    tl.store(row_others + n, others)
    tl.store(row_total + n, others + own)

    if stored is not None:
        stored += n * stride_stored
        column = vocab_id - offset
        if tl.where(vocab_id < 0, others != others, lowest < shift):
            for start in range(0, V, SPAN):
                v, tile_shift = _span(shifts, start, V, WIDTH, SPAN)
                values = tl.load(stored + v, v < V, 0.0).to(tl.float32)
                values *= tl.exp2((tile_shift - shift) * (logit_scale * LOG2_E))
                tl.store(stored + v, tl.where(vocab_id < 0, 0.0, values), v < V)
            tl.debug_barrier()  # another thread may have just rewritten the target's entry
        tl.store(
            stored + column, times_slope(-others, logit, softcap), (column >= 0) & (column < V)
        )


def combine(
    head: Head, partials: Partials, target: Tensor, target_logit: Tensor, stored: Tensor | None
) -> Totals:
    """Also finishes `stored`, the exponentials, so that stored / total is dloss / dlogit."""
    N, tiles = partials.sums.shape
    totals = Totals(*(torch.empty(N, dtype=torch.float32, device=target.device) for _ in range(5)))
    launch(
        nlm_combine, (N,), target.device,
        partials.shifts, partials.sums, target, target_logit, stored, *totals,
        tiles, 0 if stored is None else stored.shape[1], head.offset,
        0 if stored is None else stored.stride(0), head.logit_scale, head.softcap,
        WIDTH=partials.width, SPAN=SPAN,
    )  # fmt: skip
    return totals


@triton.jit(do_not_specialize=["tiles"])
def nlm_normalise(
    out: tl.tensor, shifts: tl.tensor, sums: tl.tensor, tiles: tl.tensor, V: tl.tensor,
    logit_scale: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, STEPS: tl.constexpr,
    LOG: tl.constexpr,
) -> None:  # fmt: skip
    """Move each tile of `out` from its own maximum to the token's log-sum-exp, in place.

    A program owns STEPS * SPAN classes of one token. It merges that token's partials for
    itself, which is cheaper than a launch in between.
    """
    n = tl.program_id(0).to(tl.int64)
    out += n * V
    shifts += n * tiles
    shift, _, total = _merge(shifts, sums + n * tiles, tiles, logit_scale, LOWEST)
    for step in tl.static_range(STEPS):
        v, tile_shift = _span(shifts, (tl.program_id(1) * STEPS + step) * SPAN, V, WIDTH, SPAN)
        values = tl.load(out + v, v < V, 0.0).to(tl.float32)
        below = (tile_shift - shift) * logit_scale
        if LOG:
            values += below - tl.log(total)
        else:
            values *= tl.exp2(below * LOG2_E) / total
        tl.store(out + v, values, v < V)


def softmax(head: Head, out: Tensor, log: bool) -> None:
    """Fill the contiguous `out` with probabilities, or with their logarithms."""
    partials = exponentials(head, None, None, out, Epilogue(log))
    N, V = out.shape
    steps = 2
    launch(
        nlm_normalise, (N, cdiv(V, steps * SPAN)), out.device,
        out, partials.shifts, partials.sums, partials.sums.shape[1], V, head.logit_scale,
        WIDTH=partials.width, SPAN=SPAN, STEPS=steps, LOG=log, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tiles"])
def nlm_statistics(
    shifts: tl.tensor, sums: tl.tensor, maxima: tl.tensor, argmaxes: tl.tensor, moments: tl.tensor,
    target: tl.tensor, target_logit: tl.tensor, entropy: tl.tensor, argmax: tl.tensor,
    tiles: tl.tensor, logit_scale: tl.tensor,
) -> None:  # fmt: skip
    """entropy = log S - Σ exp(d) d / S, where d = (logit - top) * logit_scale and S = Σ exp(d).

    A program owns one token, and reads its partials. Measured from the top logit, both terms are
    positive, so nothing cancels.
    """
    n, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PARTIALS)
    logit = tl.load(target_logit + n)
    highs = tl.full((PARTIALS,), LOWEST, tl.float32)
    for start in range(0, tiles, PARTIALS):
        index, inside = n * tiles + start + lane, start + lane < tiles
        highs = tl.maximum(highs, tl.load(maxima + index, inside, LOWEST))
    top = tl.maximum(tl.max(highs, 0), logit)

    masses, moment = tl.zeros((PARTIALS,), tl.float32), tl.zeros((PARTIALS,), tl.float32)
    first = tl.full((PARTIALS,), NOWHERE, tl.int32)
    for start in range(0, tiles, PARTIALS):
        index, inside = n * tiles + start + lane, start + lane < tiles
        max_logit = tl.load(maxima + index, inside, LOWEST)
        factor = tl.exp2((tl.load(shifts + index, inside, LOWEST) - top) * (logit_scale * LOG2_E))
        mass = tl.load(sums + index, inside, 0.0) * factor
        masses += mass
        moment += tl.load(moments + index, inside, 0.0) * factor * logit_scale
        moment += mass * tl.maximum((max_logit - top) * logit_scale, MIN_LOG)
        first = tl.minimum(first, tl.load(argmaxes + index, inside & (max_logit == top), NOWHERE))

    gap = tl.maximum((logit - top) * logit_scale, MIN_LOG)
    own, others = tl.exp2(gap * LOG2_E), tl.sum(masses, 0)
    mean = (tl.sum(moment, 0) + own * gap) / (others + own)
    tl.store(entropy + n, log1p(others + (own - 1.0)) - mean)
    vocab_id, best = tl.load(target + n), tl.min(first, 0)
    tl.store(
        argmax + n, tl.where((logit == top) & (vocab_id < best) | (best == NOWHERE), vocab_id, best)
    )


def statistics(
    head: Head, partials: Partials, target: Tensor, target_logit: Tensor
) -> tuple[Tensor, Tensor]:
    """The entropy, and the lowest id among the likeliest classes."""
    N, tiles = partials.sums.shape
    entropy = torch.empty(N, dtype=torch.float32, device=target.device)
    argmax = torch.empty(N, dtype=torch.int64, device=target.device)
    launch(
        nlm_statistics, (N,), target.device,
        partials.shifts, partials.sums, partials.maxima, partials.argmaxes, partials.moments,
        target, target_logit, entropy, argmax, tiles, head.logit_scale,
    )  # fmt: skip
    return entropy, argmax
