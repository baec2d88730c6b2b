"""How a walk is spread over a chip.

    alone     One program holds the whole recurrent weight for a batch tile, and waits for nobody.
    split     A team of programs holds it between them, and they exchange h at every step.
    stepped   One launch for each step, which reads the weight again.

Each is a `Tile`: `rows` of the batch, `columns` hidden units for a program, and `resident` if the
weight stays on the chip.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from nlm.kernels.recurrent import exchange
from nlm.kernels.recurrent.multiply import Product
from nlm.kernels.recurrent.operands import CELLS, Cell
from nlm.kernels.runtime.chips import Chip
from nlm.kernels.runtime.launch import count_tiles, power_of_two
from nlm.kernels.runtime.tiles import Problem, Tile, preferred, row_class

ALONE, SPLIT, STEPPED = REGIMES = ("alone", "split", "stepped")
# Teams that are not resident together take turns. Beyond this many turns, stepping is no slower.
MOST_WAVES = 4
BYTES_IN_FLIGHT = 256  # of operands on their way to a held weight, for each thread, at most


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

    def problem(self, backward: bool = False) -> Problem:
        name = f"walk-{self.cell}" + "-back" * backward
        return Problem(name, self.dtype, row_class(self.B), self.H)

    def teams(self, tile: Tile) -> int:
        return self.directions * count_tiles(self.B, tile.rows)

    def shares(self, tile: Tile) -> int:
        return count_tiles(self.H, tile.columns)

    def outputs(self, tile: Tile) -> int:
        """A program's columns of h."""
        if self.P == self.H:
            return tile.columns
        return power_of_two(count_tiles(self.P, self.shares(tile)), min(tile.columns, 16))


def regime_of(tile: Tile) -> str:
    return STEPPED if not tile.resident else SPLIT if tile.parts > 1 else ALONE


def teams_at_once(chip: Chip, shape: Shape, tile: Tile) -> int:
    """Programs that wait for each other each get a multiprocessor, so all are surely resident."""
    if regime_of(tile) != SPLIT:
        return max(shape.teams(tile), 1)
    return chip.multiprocessors // shape.shares(tile)


def _shared_bytes(shape: Shape, tile: Tile) -> int:
    """An estimate for a resident tile: its weights, and room to stage an operand."""
    H, P = (count_tiles(size, tile.depth) * tile.depth for size in (shape.H, shape.P))
    if regime_of(tile) == ALONE:
        P = shape.outputs(tile)
    gates, projects = CELLS[shape.cell].gates, shape.P != shape.H
    by_units, by_outputs = tile.columns * P, shape.outputs(tile) * H
    weights = gates * max(by_units, by_outputs) + projects * min(by_units, by_outputs)
    return (weights + 2 * tile.rows * tile.depth) * shape.dtype.itemsize


def candidates(chip: Chip, shape: Shape) -> list[Tile]:
    """The tiles that suit the chip's limits, best first. The last are stepped, and always do."""
    gates, size = CELLS[shape.cell].gates, shape.dtype.itemsize
    whole = power_of_two(shape.H, 16)
    alone = Tile(16, whole, whole, warps=8 if whole > 64 else 4, stages=1, resident=1)

    def waves(tile: Tile) -> int:
        at_once = teams_at_once(chip, shape, tile)
        return count_tiles(shape.teams(tile), at_once) if at_once else MOST_WAVES + 1

    warps = 4 if chip.is_amd else 8
    depth = max(min(whole, 512 // size), 16 * warps)
    splits = [
        Tile(rows, units, depth, warps, stages=1, parts=warps, resident=1)
        for rows in (16, 32)
        for units in (8, 16, 32)
        # Each warp has accumulators of its own for the whole tile.
        if gates * rows * units <= 2048 and units < shape.H and (rows == 16 or shape.B > 16)
    ]
    splits = sorted((tile for tile in splits if waves(tile) <= MOST_WAVES), key=waves)
    resident = [t for t in (alone, *splits) if _shared_bytes(shape, t) <= chip.shared_memory]

    stages = 2 if chip.is_amd else 3
    # Backward stages an operand and a weight for every gate.
    depth = power_of_two(chip.shared_memory // (stages * gates * 32 * size) + 1, 32) // 2
    depth = min(depth, 256)
    thin = Tile(16, 16, depth, warps=4, stages=stages, parts=4 if depth >= 64 else 1)
    wide = Tile(64, 32, max(depth // 4, 16), warps=4, stages=stages)
    crowded = shape.teams(thin) * shape.shares(thin) > 2 * chip.multiprocessors
    return [*resident, *((wide, thin) if crowded else (thin, wide))]


def tiles_for(chip: Chip, shape: Shape, backward: bool) -> list[Tile]:
    """The tiles to try, in order."""
    # A table's entry covers many batch sizes, so it counts only where it suits this one.
    first = preferred(chip, shape.problem(backward))
    return sorted(candidates(chip, shape), key=lambda tile: tile != first)


@dataclass(frozen=True)
class Constants:
    """Everything that a walk's kernel is compiled for."""

    cell: Cell
    H: int
    P: int
    directions: int
    batch_first: bool
    normalises: bool
    projects: bool
    persistent: bool
    alone: bool
    regroups: bool  # the cell takes whole rows, where the products take columns
    shares: int  # programs in a team
    rows: int
    units: int
    outputs: int
    cell_rows: int
    whole: int
    recurrence: Product
    projection: Product
    # The phases that this launch takes.
    recurs: bool = True
    updates: bool = True
    finishes: bool = True  # forward: the projection if there is one, and the new h
    unprojects: bool = False


def options_for(chip: Chip, tile: Tile, phases: Constants) -> dict[str, int]:
    """Triton's launch options. A launch with no product takes the warps that whole rows need."""
    if phases.updates and not (phases.recurs or phases.unprojects):
        return {"num_warps": min(max(phases.cell_rows * phases.whole // 128, 4), 16)}
    return tile.options(chip) | (exchange.OPTIONS if regime_of(tile) == SPLIT else {})


@functools.cache
def launches(shape: Shape, tile: Tile, backward: bool) -> tuple[Constants, ...]:
    """The launches of one step, or the one launch of all. `shape.B` is not read."""
    alone, projects = regime_of(tile) == ALONE, shape.P != shape.H
    regroups, shares = shape.normalises and not alone, shape.shares(tile)
    sums = tile.rows * tile.columns * (1 if backward else CELLS[shape.cell].gates)
    in_flight = BYTES_IN_FLIGHT // (4 if sums > 1024 else 1)  # they share the registers
    ahead = in_flight * 32 * tile.warps // (tile.rows * tile.depth * shape.dtype.itemsize)
    over_H = Product(shape.H, tile.depth, tile.parts, shape.precision, ahead)
    over_P = replace(over_H, depth=shape.P, chunk=shape.outputs(tile) if alone else tile.depth)
    every = Constants(
        CELLS[shape.cell], shape.H, shape.P, shape.directions, shape.batch_first,
        shape.normalises, projects, bool(tile.resident), alone, regroups, shares,
        tile.rows, tile.columns, shape.outputs(tile),
        power_of_two(count_tiles(tile.rows, shares), 1), power_of_two(shape.H, 16),
        *((over_H, over_P) if backward else (over_P, over_H)), unprojects=backward and projects,
    )  # fmt: skip
    if tile.resident:
        return (every,)
    # Each phase, and whether an exchange comes before it.
    if backward:
        phases = [("recurs", True), *[("unprojects", True)] * projects, ("updates", regroups)]
    else:
        phases = [("recurs", True), ("updates", regroups), ("finishes", projects)]
    idle = replace(every, recurs=False, updates=False, finishes=False, unprojects=False)
    result: list[Constants] = []
    for phase, exchanged in phases:
        result.append(replace(idle if exchanged else result.pop(), **{phase: True}))  # type: ignore[arg-type]
    return tuple(result)
