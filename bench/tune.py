"""The search for the fastest right tile of each problem."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nlm.bench.case import EAGER, OURS, Case, Step, Tensors
from nlm.bench.cases import in_graph, is_launch_bound
from nlm.bench.dry_run import Variant, events_of
from nlm.bench.measure import measure, ran
from nlm.bench.ops import OPS
from nlm.bench.runner import Runner
from nlm.bench.standing import FASTER, Row, verdict
from nlm.kernels.runtime.events import listening
from nlm.kernels.runtime.gpus import GPUSpec
from nlm.kernels.runtime.tiles import Choice, Problem, Tile, force, table_as_json
from nlm.system.files import save_json

SECONDS = 0.5  # of timing for a problem
REPEATS = 10  # on a GPU, where a race would show as other bits


class Search(NamedTuple):
    case: Case
    problem: Problem
    tiles: tuple[Tile, ...]  # the rule's choice first


class Finding(NamedTuple):
    search: Search
    rows: list[Row]  # one for each tile
    best: Tile | None


def searches_for(cases: list[Case], gpu: GPUSpec) -> list[Search]:
    """Each problem that the cases pose, in the first case that poses it."""
    searches: dict[Problem, Search] = {}
    for case in cases:
        stand_in = OPS[case.op].stand_in
        case = stand_in(case) if stand_in else case
        timed = in_graph(case) if is_launch_bound(case) else case  # a tile changes no host time
        for event in events_of(case, gpu):
            if isinstance(event, Choice) and len(event.candidates) > 1:
                searches.setdefault(event.problem, Search(timed, event.problem, event.candidates))
    return list(searches.values())


def _on_tile(tile: Tile, problem: Problem, case: Case, tensors: Tensors) -> Step:
    op = OPS[case.op]
    step = op.entrant(op.ours)(case, tensors)

    def forced() -> list[Tensor]:
        with force(tile, problem):
            return step()

    def seeded() -> list[Tensor]:
        torch.manual_seed(0)
        return forced()

    with listening() as events:
        first = seeded()
    if (problem, tile) not in [event[:2] for event in events if isinstance(event, Choice)]:
        raise NotImplementedError("it does not fit the GPU")
    for _ in range(REPEATS if first[0].is_cuda else 1):
        if not all(map(torch.equal, first, seeded())):
            raise ArithmeticError("two runs gave different bits")
    return forced


def time_tiles(device: torch.device, seconds: float | None, search: Search) -> list[Row]:
    op = OPS[search.case.op]
    tiles = {
        f"{OURS} {tile}": functools.partial(_on_tile, tile, search.problem) for tile in search.tiles
    }
    return measure(search.case, {EAGER: op.entrant(op.eager), **tiles}, device, seconds)[1:]


def best_tile(tiles: tuple[Tile, ...], rows: list[Row]) -> Tile | None:
    """The fastest right tile. The rule's choice, the first, yields only beyond the noise."""
    right = [(row, tile) for row, tile in zip(rows, tiles, strict=True) if ran(row)]
    if not right:
        return None
    (first, usual), (fastest, tile) = right[0], min(right, key=lambda pair: pair[0].seconds or 0.0)
    return tile if verdict(fastest, first) == FASTER else usual


def run_searches(searches: list[Search], runner: Runner) -> Iterator[Finding]:
    runner.warm([Variant(s.case, (tile, s.problem)) for s in searches for tile in s.tiles])
    timed = functools.partial(time_tiles, runner.device, None if runner.interpreted else SECONDS)
    for search, rows, failure in runner.run(timed, searches):
        rows = rows or [Row(f"{OURS} {tile}", note=failure or "") for tile in search.tiles]
        yield Finding(search, rows, best_tile(search.tiles, rows))


def save_entry(folder: Path, gpu: str, key: str, tile: Tile) -> None:
    name = hashlib.sha256(f"{gpu}\n{key}".encode()).hexdigest()[:16]
    save_json(folder / f"{name}.json", table_as_json({gpu: {key: tile}}))
