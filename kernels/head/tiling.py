"""Which tile the head's product kernels take, and the launch that they share."""

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nlm.kernels.head.operands import Head
from nlm.kernels.runtime.chips import KIB, Chip, chip_of
from nlm.kernels.runtime.launch import (
    bind_context,
    count_tiles,
    dot_precision,
    launch,
    row_alignment,
)
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class

WIDE = Tile(128, 256, 64, warps=8, stages=4, parts=4, resident=1)
WIDE_ONCE = Tile(128, 256, 64, warps=8, stages=3, parts=4)
# Two of these share a multiprocessor, so one's epilogue runs behind the other's product.
SQUARE = Tile(128, 128, 64, warps=4, stages=3, parts=2)
SQUARE_SPREAD = Tile(128, 128, 64, warps=8, stages=3, parts=2)
SQUARE_AMD = Tile(128, 128, 64, warps=8, stages=2)


def candidates(chip: Chip, problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, the rule's choice first."""
    stages = 2 if chip.is_amd else 3
    if problem.dtype.itemsize == 4:
        return (Tile(16 if problem.rows == 16 else 64, 64, 32, warps=4, stages=stages),)
    if problem.rows:
        # Decoding reads W once, so a tile only has to keep many bytes in flight.
        few = Tile(problem.rows, 128, 64, warps=4, stages=stages + 1)
        return (few, Tile(problem.rows, 64, 128, warps=4, stages=stages))
    if chip.is_amd:
        return (SQUARE_AMD,)
    if chip.shared_memory < 160 * KIB:
        return (SQUARE, SQUARE_SPREAD)
    if chip.arch != "sm_90":
        return (WIDE_ONCE, SQUARE) if problem.depth > 1024 else (SQUARE, WIDE_ONCE)
    if problem.depth > 1024:
        return (WIDE, WIDE_ONCE, SQUARE)
    # A short product cannot hide its epilogue, so the overlap is worth more than a wide tile's
    # reuse. Two programs of eight warps have the registers for it only without a cap.
    return (SQUARE, SQUARE_SPREAD, WIDE) if problem.softcap else (SQUARE_SPREAD, SQUARE, WIDE)


def problem_of(head: Head) -> Problem:
    N, D = head.x.shape
    rows = 0 if head.invariant else row_class(N)
    return Problem("head", head.x.dtype, rows, D, head.softcap is not None)


def tile_for(head: Head) -> Tile:
    return choose(candidates, chip_of(head.x.device), problem_of(head))


def takes_quick_cap(head: Head) -> bool:
    """The quick tanh is off by 3e-7 of the cap: nothing beside 16-bit inputs and a usual cap."""
    return head.x.itemsize == 2 and head.softcap is not None and head.softcap <= 100


def _describable(matrix: Tensor) -> bool:
    """Whether the copy engine can address `matrix`: whole rows, each on a 16-byte boundary."""
    row_bytes = matrix.stride(0) * matrix.itemsize
    return (
        matrix.itemsize == 2
        and matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1] > 0
        and row_bytes % 16 == 0
        and matrix.data_ptr() % 16 == 0
    )


def launch_tiles(
    kernel: Any, head: Head, tile: Tile, out: Tensor | None, *args: Any, **options: Any
) -> None:
    """Run a product kernel over every tile of the head. `args` follow the shared parameters."""
    x, w, bias = head.x, head.weight, head.bias
    (N, D), V = x.shape, w.shape[0]
    chip = chip_of(x.device)
    programs = count_tiles(N, tile.rows) * count_tiles(V, tile.columns)
    if programs == 0:
        return
    # Decoding is short enough for the host's cost of encoding descriptors to show.
    engine = chip.has_descriptors and tile.rows > 64
    loads = engine and _describable(x) and _describable(w)
    stores = loads and out is not None and _describable(out)
    persistent = loads and tile.resident > 0
    if persistent:
        programs = min(programs, tile.resident * chip.multiprocessors)
    # Which multiply-adds are fused may differ between the builds with and without `out`.
    options["enable_fp_fusion"] = not head.invariant
    if loads:
        bind_context(x.device)
    describe = TensorDescriptor.from_tensor
    launch(
        kernel, (programs,), x.device,
        describe(x, [tile.rows, tile.depth]) if loads else x,
        describe(w, [tile.columns, tile.depth]) if loads else w,
        bias,
        describe(out, [tile.rows, tile.columns // tile.parts]) if stores else out,
        N, V, 0 if out is None else out.shape[1], head.offset,
        *x.stride(), *w.stride(),
        0 if bias is None else bias.stride(0),
        0 if out is None else out.stride(0),
        head.coldness, head.softcap, *args,
        D=D, BLOCK_N=tile.rows, BLOCK_V=tile.columns, BLOCK_D=tile.depth, PARTS=tile.parts,
        PRECISION=dot_precision(x.dtype), LOADS=loads, STORES=stores, PERSISTENT=persistent,
        ALIGN=row_alignment(x.stride(0), w.stride(0)), QUICK=takes_quick_cap(head),
        **tile.options(chip), **options,
    )  # fmt: skip
