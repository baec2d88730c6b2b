"""Many cases, each with its contenders."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from nlm.bench.case import COMPILED, EAGER, OURS, ROUTES, SAMPLED, Case, Entrant, is_yardstick
from nlm.bench.cases import COMPILED_BY_DEFAULT, CPU_CASES, GPU_CASES
from nlm.bench.ceilings import measure_ceilings
from nlm.bench.dry_run import Variant
from nlm.bench.measure import measure
from nlm.bench.memory import require_room
from nlm.bench.ops import OPS
from nlm.bench.pool import NOT_RUN, Outcome
from nlm.bench.results_file import Results
from nlm.bench.runner import Runner
from nlm.bench.standing import Row
from nlm.system.memory import TooLargeError

QUICK, DEFAULT, FULL = "quick", "default", "full"
# Seconds of timing for a case, on a CPU and on a GPU.
SECONDS = {QUICK: (0.5, 0.2), DEFAULT: (1.5, 0.5), FULL: (20.0, 1.5)}


class Job(NamedTuple):
    case: Case
    names: tuple[str, ...]
    device: torch.device
    seconds: float | None


def _everyone(case: Case) -> dict[str, Entrant]:
    return OPS[case.op].contenders(case, gpu=True)


def _measure(job: Job) -> list[Row]:
    everyone = _everyone(job.case)
    return measure(job.case, {name: everyone[name] for name in job.names}, job.device, job.seconds)


def job_for(case: Case, effort: str, runner: Runner) -> Job:
    gpu = runner.device.type == "cuda"
    names = list(OPS[case.op].contenders(case, gpu))
    listed = case in GPU_CASES or case in CPU_CASES
    if effort == QUICK or runner.interpreted:
        wanted = (EAGER, OURS, SAMPLED) if case.sampled_backward else (EAGER, OURS)
        names = [name for name in names if name in (*wanted, *ROUTES) or is_yardstick(name)]
    elif effort == DEFAULT and listed and case.name not in COMPILED_BY_DEFAULT:
        names = [name for name in names if name != COMPILED]
    seconds = None if runner.interpreted else SECONDS[effort][gpu]
    return Job(case, tuple(names), runner.device, seconds)


def _why_not(case: Case, device: torch.device) -> str | None:
    if is_missing(case):
        return f"it needs {OPS[case.op].needs}"
    try:
        require_room(case, device)
    except TooLargeError as error:
        return str(error)
    return None


def is_missing(case: Case) -> bool:
    library = OPS[case.op].needs
    return library is not None and importlib.util.find_spec(library) is None


def run_suite(cases: list[Case], effort: str, runner: Runner, results: Results) -> Iterator[Case]:
    """Fill `results`, and yield each case as it ends."""
    if not runner.interpreted:
        ceilings = functools.partial(measure_ceilings, device=runner.device)
        [(_, results.ceilings, _)] = runner.run(ceilings, [cases])
    jobs = []
    for case in cases:
        if why := _why_not(case, runner.device):
            results.cases[case] = [Row(OURS, note=f"not run: {why}")]
            yield case
        else:
            jobs.append(job_for(case, effort, runner))
    runner.warm([Variant(job.case) for job in jobs])

    timed = functools.partial(runner.run, _measure)
    broken = []
    for job, rows, failure in timed(jobs):
        results.cases[job.case] = rows or [Row(OURS, note=failure or "")]
        if effort == DEFAULT and COMPILED in _everyone(job.case) and COMPILED not in job.names:
            results.cases[job.case].append(Row(COMPILED, note="not run: it needs --full"))
        if failure not in (None, NOT_RUN) and runner.backend != "torch":
            broken.append(job)
        else:
            yield job.case
    for job in broken:
        rows = without_culprits(job, timed)
        if any(row.note != NOT_RUN for row in rows):
            results.cases[job.case] = rows
        yield job.case


def without_culprits(job: Job, timed: Callable[[list[Job]], Iterator[Outcome]]) -> list[Row]:
    """After a crash or a hang: try each contender alone, then time the survivors together."""
    alone = timed([job._replace(names=(name,), seconds=None) for name in job.names])
    lost = [Row(probe.names[0], note=failure) for probe, _, failure in alone if failure]
    survivors = tuple(name for name in job.names if all(row.contender != name for row in lost))
    [(_, rows, failure)] = timed([job._replace(names=survivors)])
    return (rows or [Row(name, note=failure or "") for name in survivors]) + lost
