"""Which tile a recurrent step takes."""

import torch
from torch import Tensor

from nlm.kernels.runtime.chips import Chip, chip_of
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class


def candidates(chip: Chip, problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, the rule's choice first.

    A small batch needs small tiles to reach many multiprocessors, and deep ones to wait for
    memory few times.
    """
    stages = 2 if chip.is_amd else 3
    depth = 256 // problem.dtype.itemsize
    if problem.rows == 0:
        return (Tile(64, 64, depth // 4, warps=4, stages=stages),)
    return (
        Tile(16, 32, depth, warps=4, stages=stages),
        Tile(16, 16, depth, warps=2, stages=stages + 1),
    )


def problem_of(kernel: str, operands: tuple[Tensor, ...], rows: int, H: int) -> Problem:
    # Under autocast the operands differ, and the widest decides what fits in shared memory.
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype != dtype:
            return Problem(kernel, torch.float32, row_class(rows), H)
    return Problem(kernel, dtype, row_class(rows), H)


def tile_for(
    kernel: str, device: torch.device, operands: tuple[Tensor, ...], rows: int, H: int
) -> Tile:
    return choose(candidates, chip_of(device), problem_of(kernel, operands, rows, H))
