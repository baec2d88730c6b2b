"""A matmul with its activation in the epilogue, of given rows or of looked-up windows.

A gated unit's two projections are one matmul whose columns alternate between value and gate.
Each pair then lies in one thread's registers, and the input is read once.
"""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, matmul_accumulate, rows_at
from nlm.kernels.mixing.activations import activate
from nlm.kernels.mixing.operands import GATED
from nlm.kernels.runtime.gpus import GPUSpec, gpu_of
from nlm.kernels.runtime.launch import cdiv, dot_precision, launch, row_alignment
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class

GROUP = tl.constexpr(8)  # row blocks that pass over the weight together, while it is in cache


def candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, the rule's choice first. `block_n` counts value and gate apart."""
    stages = 2 if gpu.is_amd else 3
    if problem.dtype.itemsize == 4:
        return (Tile(16 if problem.rows == 16 else 64, 64, 32, num_warps=4, num_stages=stages),)
    if problem.rows:
        return (Tile(problem.rows, 64, 128, num_warps=4, num_stages=stages),)
    square = Tile(128, 128, 64, num_warps=8, num_stages=stages)
    if gpu.arch != "sm_90":
        return (square,)
    wide = Tile(128, 256, 64, num_warps=8, num_stages=3)
    # Two square programs share an SM, which hides a short matmul's epilogue.
    return (wide, square) if problem.depth > 1536 else (square, wide)


def options_for(gpu: GPUSpec, tile: Tile, casts: bool) -> dict[str, int]:
    """Triton's launch options.

    wgmma takes an operand that was cast from registers. In a pipelined loop, Triton 3.6 lets the
    next cast overwrite those while it runs (triton 9433).
    """
    return tile.options(gpu) | ({"num_stages": 1} if casts and gpu.arch == "sm_90" else {})


@triton.jit
def _tile_indices(
    N: tl.tensor, H: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    """This program's tokens, its first output, and the weight's row for each of its columns."""
    UNITS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    ACROSS: tl.constexpr = (H + UNITS - 1) // UNITS
    first = tl.program_id(0) // (GROUP * ACROSS) * GROUP
    height = tl.minimum(tl.cdiv(N, ROWS) - first, GROUP)
    within = tl.program_id(0) % (GROUP * ACROSS)
    start, column = within // height * UNITS, indices(0, COLUMNS)
    unit = start + (column // 2 if GATED else column)
    row = unit + column % 2 * H if GATED else unit
    return indices((first + within % height) * ROWS, ROWS), start, row, unit < H


@triton.jit
def _finish(
    total: tl.tensor, bias: tl.tensor | None, y: tl.tensor, z: tl.tensor | None, n: tl.tensor,
    N: tl.tensor, start: tl.tensor, row: tl.tensor, real: tl.tensor, H: tl.constexpr,
    F: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        total += tl.load(bias + row, real, 0.0).to(tl.float32)[None, :]
    if GATED:
        value, gate = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
    else:
        value = total
    j = indices(start, value.shape[1])[None, :]
    inside = (n[:, None] < N) & (j < H)
    if z is not None:
        tl.store(z + n[:, None] * (2 * H if GATED else H) + j, value, inside)
        if GATED:
            tl.store(z + n[:, None] * (2 * H) + H + j, gate, inside)
    if GATED:
        value *= activate(gate, F)
    else:
        value = activate(value, F)
    tl.store(y + n[:, None] * H + j, value, inside)


@triton.jit(do_not_specialize=["N"])
def nlm_gated_linear(
    x: tl.tensor, w: tl.tensor, bias: tl.tensor | None, y: tl.tensor, z: tl.tensor | None,
    N: tl.tensor, stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor,
    stride_wd: tl.tensor, D: tl.constexpr, H: tl.constexpr, F: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """y = f(x wᵀ + bias). A program owns one tile of y, and stores its z only for backward."""
    n, start, row, real = _tile_indices(N, H, GATED, ROWS, COLUMNS)
    total = matmul_accumulate(
        tl.zeros((ROWS, COLUMNS), tl.float32), rows_at(x, n, stride_xn, ALIGN), n < N, stride_xd,
        rows_at(w, row, stride_wv, ALIGN), real, stride_wd, D, DEPTH, y.dtype.element_ty, PRECISION,
    )  # fmt: skip
    _finish(total, bias, y, z, n, N, start, row, real, H, F, GATED)


@triton.jit(do_not_specialize=["N", "V"])
def nlm_window_linear(
    table: tl.tensor, w: tl.tensor, bias: tl.tensor | None, y: tl.tensor, z: tl.tensor | None,
    N: tl.tensor, stride_xn: tl.tensor, stride_xd: tl.tensor, stride_wv: tl.tensor,
    stride_wd: tl.tensor, ids: tl.tensor, V: tl.tensor, K: tl.constexpr, D: tl.constexpr,
    H: tl.constexpr, F: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """y = f(Σ_k table[ids[:, k]] w_kᵀ + bias). Rows of the table go straight into the matmul."""
    n, start, row, real = _tile_indices(N, H, GATED, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    weights = rows_at(w, row, stride_wv, ALIGN)
    for k in range(K):
        word = tl.load(ids + n * K + k, n < N, -1).to(tl.int64)
        total = matmul_accumulate(
            total, rows_at(table, word, stride_xn, ALIGN), (word >= 0) & (word < V), stride_xd,
            weights + tl.cast(k, tl.int64) * D * stride_wd, real, stride_wd,
            D, DEPTH, y.dtype.element_ty, PRECISION,
        )  # fmt: skip
    _finish(total, bias, y, z, n, N, start, row, real, H, F, GATED)


def activated_matmul(
    x: Tensor, ids: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str,
    y: Tensor, z: Tensor | None,
) -> None:  # fmt: skip
    """With `ids`, (N, K), `x` is the table. All but `x` and `weight` are contiguous."""
    (N, H), D, gpu = y.shape, x.shape[1], gpu_of(y.device)
    gated = activation in GATED
    # Under autocast a table is cast as it is loaded, and its wider rows decide what fits.
    dtype = max(x.dtype, y.dtype, key=lambda kind: kind.itemsize)
    tile = choose(candidates, gpu, Problem("linear", dtype, row_class(N), weight.shape[1])).take()
    grid = (cdiv(N, tile.block_m) * cdiv(H, tile.block_n // (1 + gated)),)
    shared = (x, weight, bias, y, z, N, *x.stride(), *weight.stride())
    constants = (
        D, H, GATED.get(activation, activation), gated, tile.block_m, tile.block_n, tile.block_k,
        row_alignment(x.stride(0), weight.stride(0)), dot_precision(y.dtype),
    )  # fmt: skip
    options = options_for(gpu, tile, casts=x.dtype != y.dtype)
    if ids is None:
        launch(nlm_gated_linear, grid, y.device, *shared, *constants, **options)
    else:
        window = (ids, len(x), ids.shape[1])
        launch(nlm_window_linear, grid, y.device, *shared, *window, *constants, **options)
