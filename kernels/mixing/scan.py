"""Mamba's selective scan: h = exp(Δ A) h + Δ B x, and y = C · h + D x.

A program owns a few channels of one sequence, and keeps their state in registers from the first
step to the last. Steps are unrolled a chunk at a time, with the stores after the loads, so that
a chunk waits for memory once. Only the state between chunks is kept, and backward makes the rest
again, as in Gu and Dao's kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.mixing.operands import CHUNK, Scan
from nlm.kernels.runtime.gpus import GPUSpec, gpu_of
from nlm.kernels.runtime.launch import cdiv, launch, power_of_two
from nlm.kernels.runtime.tiles import Problem, Tile, choose

SHORT = 4  # the chunk of a scan that is no longer, such as one token's
CHANNELS = 16


@triton.jit
def _at(
    values: tl.tensor, first: tl.tensor, i: tl.constexpr, j: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Step i of the chunk at `first`. Added last, it is a constant in the instruction, and the
    chunk's steps share one address register."""
    return values + (first * W + j) + i * W


@triton.jit
def _read(
    values: tl.tensor, first: tl.tensor, i: tl.constexpr, real: tl.tensor, j: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.load(_at(values, first, i, j, W), real & (j < W), 0.0).to(tl.float32)


@triton.jit
def _after_reset(
    h: tl.tensor, resets: tl.tensor | None, token: tl.tensor, real: tl.tensor
) -> tl.tensor:
    if resets is not None:
        h = tl.where(tl.load(resets + token, real, 0) != 0, 0.0, h)
    return h


@triton.jit
def _advance(
    h: tl.tensor, x: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor,
    resets: tl.tensor | None, first: tl.tensor, i: tl.constexpr, real: tl.tensor, j: tl.tensor,
    s: tl.tensor, H: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A step past the end has Δ = 0, and leaves h as it is."""
    step = _read(delta, first, i, real, j, H)
    fed = step * _read(x, first, i, real, j, H) * _read(B, first, i, real, s, S)
    return tl.fma(tl.exp2(step * LOG2_E * A), _after_reset(h, resets, first + i, real), fed)


@triton.jit(do_not_specialize=["T"])
def nlm_scan(
    x: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor | None,
    state: tl.tensor | None, resets: tl.tensor | None, y: tl.tensor, final: tl.tensor,
    kept: tl.tensor | None, T: tl.tensor, H: tl.constexpr, S: tl.constexpr,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    j, s = indices(tl.program_id(1) * CHANNELS, CHANNELS)[:, None], indices(0, STATES)[None, :]
    own, inside = j * S + s, (j < H) & (s < S)
    rates = tl.load(A + own, inside, 0.0).to(tl.float32)
    h = tl.zeros((CHANNELS, STATES), tl.float32)
    if state is not None:
        h += tl.load(state + row * H * S + own, inside, 0.0).to(tl.float32)
    chunks = tl.cdiv(T, CHUNK)
    for chunk in range(chunks):
        if kept is not None:
            tl.store(kept + (row * chunks + chunk) * H * S + own, h, inside)
        first, left, outputs = row * T + chunk * CHUNK, T - chunk * CHUNK, ()
        for i in tl.static_range(CHUNK):
            h = _advance(h, x, delta, rates, B, resets, first, i, i < left, j, s, H, S)
            out = tl.sum(h * _read(C, first, i, i < left, s, S), 1, keep_dims=True)
            if D is not None:
                out += tl.load(D + j, j < H).to(tl.float32) * _read(x, first, i, i < left, j, H)
            outputs = outputs + (out,)
        for i in tl.static_range(CHUNK):
            tl.store(_at(y, first, i, j, H), outputs[i], (i < left) & (j < H))
    tl.store(final + row * H * S + own, h, inside)


@triton.jit(do_not_specialize=["T"])
def nlm_scan_backward(
    x: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor | None,
    resets: tl.tensor | None, kept: tl.tensor, dy: tl.tensor, dh: tl.tensor, dx: tl.tensor,
    d_delta: tl.tensor, dA: tl.tensor, dB: tl.tensor, dC: tl.tensor, dD: tl.tensor, T: tl.tensor,
    H: tl.constexpr, S: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """dh turns from the final state's gradient into the first's. Sums that cross programs are
    left in parts: dA and dD for each sequence, dB and dC for each block of channels."""
    row = tl.program_id(0).to(tl.int64)
    j, s = indices(tl.program_id(1) * CHANNELS, CHANNELS)[:, None], indices(0, STATES)[None, :]
    own, inside = j * S + s, (j < H) & (s < S)
    part = tl.program_id(1).to(tl.int64) * tl.num_programs(0) * T
    rates = tl.load(A + own, inside, 0.0).to(tl.float32)
    g = tl.load(dh + row * H * S + own, inside, 0.0)
    to_rates, to_skip = tl.zeros_like(rates), tl.zeros((CHANNELS, 1), tl.float32)
    chunks = tl.cdiv(T, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        first, left = row * T + chunk * CHUNK, T - chunk * CHUNK
        h = tl.load(kept + (row * chunks + chunk) * H * S + own, inside, 0.0)
        states = (h,)
        for i in tl.static_range(CHUNK):
            h = _advance(h, x, delta, rates, B, resets, first, i, i < left, j, s, H, S)
            states = states + (h,)
        for i in tl.static_range(CHUNK - 1, -1, -1):
            token, real = first + i, i < left
            value, step = _read(x, first, i, real, j, H), _read(delta, first, i, real, j, H)
            grad_y = _read(dy, first, i, real, j, H)
            g = tl.fma(grad_y, _read(C, first, i, real, s, S), g)
            fed = tl.sum(g * _read(B, first, i, real, s, S), 1, keep_dims=True)
            to_C = tl.sum(grad_y * states[i + 1], 0, keep_dims=True)
            tl.store(_at(dC, part + first, i, s, S), to_C, real & (s < S))
            to_B = tl.sum(g * (step * value), 0, keep_dims=True)
            tl.store(_at(dB, part + first, i, s, S), to_B, real & (s < S))
            g = _after_reset(g * tl.exp2(step * LOG2_E * rates), resets, token, real)
            decayed = g * _after_reset(states[i], resets, token, real)
            to_rates = tl.fma(decayed, step, to_rates)
            to_step = tl.fma(fed, value, tl.sum(decayed * rates, 1, keep_dims=True))
            to_value = fed * step
            if D is not None:
                to_value = tl.fma(grad_y, tl.load(D + j, j < H).to(tl.float32), to_value)
                to_skip = tl.fma(grad_y, value, to_skip)
            tl.store(_at(dx, first, i, j, H), to_value, real & (j < H))
            tl.store(_at(d_delta, first, i, j, H), to_step, real & (j < H))
    tl.debug_barrier()  # a small tile's values are held by many warps, and one may not have read
    tl.store(dh + row * H * S + own, g, inside)
    tl.store(dA + row * H * S + own, to_rates, inside)
    tl.store(dD + row * H + j, to_skip, j < H)


def candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """Channels by states by steps. The rule's tile has two values of state for each thread.

    With eight, a usual tile is one warp and needs few barriers or none, but an SM holds fewer.
    """
    states = power_of_two(problem.depth, 4)
    channels = max(min(CHANNELS, 1024 // states), 1)
    warps = (min(max(channels * states // (32 * values), 1), 8) for values in (2, 8))
    return tuple(Tile(channels, states, CHUNK, count, 1) for count in dict.fromkeys(warps))


def _launch_shape(scan: Scan, backward: bool) -> tuple[tuple[int, int], tuple[int, ...], dict]:
    """The grid, the sizes and constants, and the options."""
    (B, T, H), S, gpu = scan.x.shape, scan.A.shape[1], gpu_of(scan.x.device)
    problem = Problem("scan" + "-backward" * backward, scan.x.dtype, 0, S)
    tile = choose(candidates, gpu, problem).take()
    sizes = (T, H, S, tile.block_m, tile.block_n, SHORT if T <= SHORT else CHUNK)
    # A product that is fused into a sum across lanes rounds otherwise in each lane, and the lanes
    # then store different values to one address. The kernels write out their own multiply-adds.
    options = {"num_warps": tile.num_warps, "num_stages": 1, "enable_fp_fusion": False}
    if tile.num_warps <= 4 and not gpu.is_amd:  # left alone, ptxas spills to reach fewer registers
        options["maxnreg"] = 255 if backward or tile.num_warps == 1 else 128
    return (B, cdiv(H, tile.block_m)), sizes, options


def scan(operands: Scan, y: Tensor, final: Tensor, kept: Tensor | None) -> None:
    """Fill `y`, `final`, and `kept` with the state before each chunk. All are contiguous."""
    grid, sizes, options = _launch_shape(operands, backward=False)
    launch(nlm_scan, grid, y.device, *operands, y, final, kept, *sizes, **options)


def scan_backward(operands: Scan, kept: Tensor, dy: Tensor, dh: Tensor) -> list[Tensor]:
    """The gradients of x, delta, A, B, C and D. The float32 `dh` becomes that of the first
    state."""
    x, delta, _, B, *_ = operands
    grid, sizes, options = _launch_shape(operands, backward=True)

    def empty(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=x.device)

    dx, d_delta = empty(x.shape, x.dtype), empty(x.shape, delta.dtype)
    parts = [empty(dh.shape), *(empty((grid[1], *B.shape)) for _ in "BC"), empty(dh.shape[:2])]
    launch(
        nlm_scan_backward, grid, x.device, *operands[:6], operands.resets, kept, dy, dh, dx,
        d_delta, *parts, *sizes, **options,
    )  # fmt: skip
    return [dx, d_delta, *(part.sum(0) for part in parts)]
