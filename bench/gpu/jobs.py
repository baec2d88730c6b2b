"""What the workers do. Kernels are imported late, once a worker's environment is set."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import nlm
from nlm.bench.cases import STEP, Case, Forward, Tensors, make_tensors, stepper
from nlm.bench.contenders import EAGER, OURS, contenders_for, eager, ours
from nlm.bench.measure import Row, measure
from nlm.bench.results_file import CHECKOUT
from nlm.kernels.runtime.chips import Chip
from nlm.kernels.runtime.tiles import Problem, Tile, force

if TYPE_CHECKING:
    from nlm.kernels.runtime.offline import Compiled

SUITE = ("tests/contract", "tests/functional", "tests/kernels/test_every_tile.py")


class Bench(NamedTuple):
    case: Case
    device: torch.device
    rounds: int
    names: tuple[str, ...] = ()  # contenders
    tiles: tuple[Tile, ...] = ()


def search_space(case: Case, chip: Chip) -> tuple[Problem, tuple[Tile, ...]]:
    """The table entry that a case's forward kernel reads, and the tiles that it could hold."""
    from nlm.kernels.head import tiling as head
    from nlm.kernels.head.operands import Head
    from nlm.kernels.recurrent import tiling as step

    x = make_tensors(case, torch.device("meta"))["input"]
    if case.op == STEP:
        problem = step.problem_of("tanh", (x,), case.rows, case.width)
        return problem, step.candidates(chip, problem)
    problem = head.problem_of(Head(x, x, None, 1.0, case.softcap))
    return problem, head.candidates(chip, problem)


def compile_case(case: Case, chip: Chip, tile: Tile | None = None) -> list["Compiled"]:
    """Every kernel that a case launches, on `tile` if given. Also fills Triton's disk cache."""
    from nlm.kernels.runtime.offline import compiling_for

    tensors = make_tensors(case, torch.device("meta"))
    tiling = contextlib.nullcontext() if tile is None else force(tile)
    with compiling_for(chip) as compiled, tiling, nlm.backend("triton"):
        stepper(ours(case, tensors), tensors)()
    return compiled


def precompile(job: tuple[Case, Chip, Tile | None]) -> None:
    compile_case(*job)


class _Recorder:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.collected: list[str] = []
        self.failures: list[str] = []
        self.skipped = False

    def pytest_collection_finish(self, session: Any) -> None:
        self.collected = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.skipped |= report.skipped
        if report.failed:
            self.failures.append(report.longreprtext[-1500:])


def _pytest(*arguments: str) -> _Recorder:
    import pytest

    recorder = _Recorder()
    options = ["-qq", "--tb=short", "-p", "no:cacheprovider", "--rootdir", str(CHECKOUT)]
    status = pytest.main([*options, *arguments], plugins=[recorder])
    if status != 0 and not recorder.failures:
        raise RuntimeError(f"pytest ended with status {int(status)}; see log.txt")
    return recorder


def collect_tests(paths: tuple[str, ...]) -> list[str]:
    return _pytest("--collect-only", *(str(CHECKOUT / path) for path in paths)).collected


def run_test(test: str) -> str:
    recorder = _pytest(f"{CHECKOUT}/{test}")
    if recorder.failures:
        return f"failed: {recorder.failures[0]}"
    return "skipped" if recorder.skipped else "passed"


def _ours_on(tile: Tile, case: Case, tensors: Tensors) -> Forward:
    forward = ours(case, tensors)

    def forced() -> Any:
        with force(tile):
            return forward()

    return forced


def time_tiles(job: Bench) -> list[Row]:
    """A row for each tile, in order."""
    tiles = {f"{OURS} {tile}": functools.partial(_ours_on, tile) for tile in job.tiles}
    with nlm.backend("triton"):
        return measure(job.case, {EAGER: eager, **tiles}, job.device, job.rounds)[1:]


def time_contenders(job: Bench) -> list[Row]:
    everyone = contenders_for(job.case, others=True, gpu=True)
    with nlm.backend("triton"):
        return measure(
            job.case, {name: everyone[name] for name in job.names}, job.device, job.rounds
        )
