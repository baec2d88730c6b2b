"""How the time loop of a layer is spread over a GPU.

    single-SM   Persistent. One program holds the whole recurrent weight for a batch tile.
    multi-SM    Persistent. A group of programs holds it, and meets at a grid barrier every step.
    per-step    One launch for each step, which reads the weight again.

`choose` ranks them for a shape. A tile's `block_m` counts rows of the batch, and `block_n` hidden
units.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from nlm.kernels.recurrent import grid_barrier
from nlm.kernels.recurrent.matmul import MatmulConfig
from nlm.kernels.recurrent.operands import CELLS, MULTI_SM, PER_STEP, SINGLE_SM, CellSpec
from nlm.kernels.runtime.gpus import KIB, GPUSpec
from nlm.kernels.runtime.launch import cdiv, power_of_two
from nlm.kernels.runtime.tiles import Choice, Problem, Settings, Tile, preferred, row_class

# Groups that are not resident together run in waves. Beyond this many, per-step is no slower.
MAX_WAVES = 4
BYTES_IN_FLIGHT = 256  # of operands on their way to resident weights, for each thread, at most
MAX_STAGED = 4  # chunks of an operand. With more, the first matmul would wait for too many loads.


class Shape(NamedTuple):
    cell: str
    dtype: torch.dtype
    precision: str
    B: int
    H: int
    P: int  # the width of h. It is less than H only with a projection.
    directions: int
    normalises: bool
    batch_first: bool
    heads: int = 1  # blocks on the diagonal of each gate's recurrent weight

    @property
    def head_size(self) -> int:
        return self.H // self.heads

    @property
    def heads_in_group(self) -> int:
        """Heads have nothing to exchange, unless the cell sums over all their units."""
        return self.heads if CELLS[self.cell].sums_units else 1

    def problem(self, backward: bool = False) -> Problem:
        name = f"{self.cell}-layer-{'backward' if backward else 'forward'}"
        return Problem(name, self.dtype, row_class(self.B), self.head_size)

    def groups(self, tile: Tile) -> int:
        return self.directions * cdiv(self.B, tile.block_m) * self.heads // self.heads_in_group

    def group_size(self, tile: Tile) -> int:
        return cdiv(self.head_size, tile.block_n) * self.heads_in_group

    def outputs(self, tile: Tile) -> int:
        """A program's columns of h."""
        if self.P == self.H:
            return tile.block_n
        return power_of_two(cdiv(self.P, self.group_size(tile)), min(tile.block_n, 16))


def strategy_of(tile: Tile) -> str:
    return PER_STEP if not tile.persistent else MULTI_SM if tile.split_k > 1 else SINGLE_SM


def groups_at_once(gpu: GPUSpec, shape: Shape, tile: Tile) -> int:
    """Programs that wait for each other each get an SM, so all are surely resident."""
    if strategy_of(tile) != MULTI_SM:
        return max(shape.groups(tile), 1)
    return gpu.num_sms // shape.group_size(tile)


def _spare_bytes(gpu: GPUSpec, shape: Shape, tile: Tile) -> int:
    """An estimate of the shared memory that a resident tile's weights leave."""
    H, P = (cdiv(size // shape.heads, tile.block_k) * tile.block_k for size in (shape.H, shape.P))
    if strategy_of(tile) == SINGLE_SM:
        P = shape.outputs(tile)
    gates, projects = CELLS[shape.cell].gates, shape.P != shape.H
    by_units, by_outputs = tile.block_n * P, shape.outputs(tile) * H
    weights = gates * max(by_units, by_outputs) + projects * min(by_units, by_outputs)
    return gpu.shared_memory - weights * shape.dtype.itemsize


def _chunk_bytes(shape: Shape, tile: Tile) -> int:
    return tile.block_m * tile.block_k * shape.dtype.itemsize


def candidates(gpu: GPUSpec, shape: Shape) -> list[Tile]:
    """The tiles that suit the GPU's limits, best first. The last are per-step, and always do."""
    gates, size = CELLS[shape.cell].gates, shape.dtype.itemsize
    whole = power_of_two(shape.head_size, 16)
    single_sm = Tile(16, whole, whole, num_warps=8 if whole > 64 else 4, num_stages=1, persistent=1)

    def waves(tile: Tile) -> int:
        at_once = groups_at_once(gpu, shape, tile)
        return cdiv(shape.groups(tile), at_once) if at_once else MAX_WAVES + 1

    warps = 4 if gpu.is_amd else 8
    depth = max(min(whole, 512 // size), 16 * warps)
    multi_sm = [
        Tile(rows, units, depth, warps, num_stages=1, split_k=warps, persistent=1)
        for rows in (16, 32)
        for units in (8, 16, 32)
        # Each warp has accumulators of its own for the whole tile.
        if gates * rows * units <= 2048 and units < shape.head_size and (rows == 16 or shape.B > 16)
    ]
    multi_sm = sorted((tile for tile in multi_sm if waves(tile) <= MAX_WAVES), key=waves)
    if not gpu.is_amd:  # half the rows halve what each SM reads in a step, and need twice the SMs
        halves = [replace(tile, block_m=8) for tile in multi_sm if tile.block_m == 16]
        multi_sm += [tile for tile in halves if waves(tile) == 1]
    resident = [
        tile
        for tile in [single_sm] * (shape.heads_in_group == 1) + multi_sm
        if _spare_bytes(gpu, shape, tile) >= 2 * _chunk_bytes(shape, tile)
    ]

    stages = 2 if gpu.is_amd else 3
    # Backward stages an operand and a weight for every gate.
    depth = power_of_two(gpu.shared_memory // (stages * gates * 32 * size) + 1, 32) // 2
    depth = min(depth, 256)
    thin = Tile(16, 16, depth, num_warps=4, num_stages=stages, split_k=4 if depth >= 64 else 1)
    wide = Tile(64, 32, max(depth // 4, 16), num_warps=4, num_stages=stages)
    crowded = shape.groups(thin) * shape.group_size(thin) > 2 * gpu.num_sms
    return [*resident, *((wide, thin) if crowded else (thin, wide))]


def tiles_for(gpu: GPUSpec, shape: Shape, backward: bool) -> list[Tile]:
    """The tiles to try, in order."""
    # A table's entry covers many batch sizes, so it counts only where it suits this one.
    first = preferred(gpu, shape.problem(backward))
    return sorted(candidates(gpu, shape), key=lambda tile: tile != first)


@dataclass(frozen=True)
class KernelConfig:
    """Everything that the time loop's kernel is compiled for."""

    cell: CellSpec
    H: int
    P: int
    heads: int
    directions: int
    batch_first: bool
    normalises: bool
    projects: bool
    persistent: bool
    single_sm: bool
    regroups: bool  # the cell takes whole rows, where the matmuls take columns
    group_size: int  # programs in a group
    rows: int
    units: int
    outputs: int
    cell_rows: int
    whole: int
    recurrence: MatmulConfig
    projection: MatmulConfig
    # The phases that this launch takes.
    does_matmul: bool = True
    does_cell: bool = True
    does_output: bool = True  # forward: the projection if there is one, and the new h
    does_projection: bool = False


def options_for(gpu: GPUSpec, tile: Tile, phases: KernelConfig) -> dict[str, int]:
    """Triton's launch options. A launch with no matmul takes the warps that whole rows need."""
    if phases.does_cell and not (phases.does_matmul or phases.does_projection):
        return {"num_warps": min(max(phases.cell_rows * phases.whole // 128, 4), 16)}
    return tile.options(gpu) | (grid_barrier.OPTIONS if strategy_of(tile) == MULTI_SM else {})


def _matmul_over_hidden(gpu: GPUSpec, shape: Shape, tile: Tile, backward: bool) -> MatmulConfig:
    plain = MatmulConfig(shape.head_size, tile.block_k, tile.split_k, shape.precision)
    if strategy_of(tile) != MULTI_SM:
        return plain
    results = 1 if backward else CELLS[shape.cell].gates
    sums = tile.block_m * tile.block_n * power_of_two(results, 1)
    in_flight = BYTES_IN_FLIGHT // (4 if sums > 1024 else 1)  # they share the registers
    chunk = _chunk_bytes(shape, tile)
    spare = _spare_bytes(gpu, shape, tile) - KIB  # the compiler keeps a little for itself
    return replace(
        plain,
        prefetch=in_flight * 32 * tile.num_warps // chunk,
        staged=min(spare // chunk, MAX_STAGED),
        merges_gates=4 * tile.split_k * sums <= spare,
    )


def launches(gpu: GPUSpec, shape: Shape, tile: Tile, backward: bool) -> tuple[KernelConfig, ...]:
    """The launches of one step, or the one launch of all."""
    single_sm, projects = strategy_of(tile) == SINGLE_SM, shape.P != shape.H
    cell, group_size = CELLS[shape.cell], shape.group_size(tile)
    regroups = (shape.normalises or cell.sums_units) and not single_sm
    over_H = _matmul_over_hidden(gpu, shape, tile, backward)
    over_P = replace(
        over_H,
        K=shape.P // shape.heads,
        block_k=shape.outputs(tile) if single_sm else tile.block_k,
        masked_rows=cell.initial[0],
    )
    every = KernelConfig(
        cell, shape.H, shape.P, shape.heads, shape.directions, shape.batch_first,
        shape.normalises, projects, bool(tile.persistent), single_sm, regroups, group_size,
        tile.block_m, tile.block_n, shape.outputs(tile),
        power_of_two(cdiv(tile.block_m, group_size), 1), power_of_two(shape.H, 16),
        *((over_H, over_P) if backward else (over_P, over_H)),
        does_projection=backward and projects,
    )  # fmt: skip
    if tile.persistent:
        return (every,)
    # Each phase, and whether a barrier comes before it.
    if backward:
        phases = [
            ("does_matmul", True),
            *[("does_projection", True)] * projects,
            ("does_cell", regroups),
        ]
    else:
        phases = [("does_matmul", True), ("does_cell", regroups), ("does_output", projects)]
    idle = replace(
        every, does_matmul=False, does_cell=False, does_output=False, does_projection=False
    )
    result: list[KernelConfig] = []
    for phase, exchanged in phases:
        result.append(replace(idle if exchanged else result.pop(), **{phase: True}))  # type: ignore[arg-type]
    return tuple(result)


class Route(NamedTuple):
    strategy: str
    choice: Choice
    launches: tuple[tuple[KernelConfig, dict[str, int]], ...]  # each with Triton's options
    groups: int  # one for each direction and tile of the batch
    group_size: int  # programs
    groups_at_once: int

    def __str__(self) -> str:
        sizes = f"{self.groups} groups of {self.group_size} programs"
        return f"{self.choice.problem.kernel} is {self.strategy}; {sizes}; tile {self.choice.tile}"


@functools.lru_cache(maxsize=1024)
def choose(shape: Shape, backward: bool, settings: Settings) -> tuple[Route, ...]:
    """The routes to try, in order, for any T. Only the compiler and driver know which can run."""
    gpu = settings.gpu
    problem, every = shape.problem(backward), tuple(candidates(gpu, shape))
    return tuple(
        Route(
            strategy_of(tile), Choice(problem, tile, every),
            tuple((c, options_for(gpu, tile, c)) for c in launches(gpu, shape, tile, backward)),
            shape.groups(tile), shape.group_size(tile), groups_at_once(gpu, shape, tile),
        )
        for tile in tiles_for(gpu, shape, backward)
    )  # fmt: skip
