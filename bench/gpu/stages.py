"""The stages of a run. Each saves after every job, and stops at its own deadline."""

import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nlm.bench.cases import KL, LOGPROBS, LOSS, SAMPLE, SOFTMAX, STEP, TOPK, Case
from nlm.bench.contenders import COMPILED, OURS, contenders_for
from nlm.bench.gpu import jobs
from nlm.bench.gpu.pool import NOT_RUN, Outcome, run_jobs
from nlm.bench.measure import Row, ran
from nlm.bench.report import heading, literal, table
from nlm.bench.results_file import FORMAT, Results, save_json
from nlm.kernels.runtime.chips import chip_of
from nlm.kernels.runtime.tiles import Problem, Tile, table_as_json

FILES = ("summary.md", "tests.json", "tiles.json", "results.json", "log.txt")
# Test workers run side by side, and start pytest once for each test.
ONE_CORE = dict.fromkeys(
    ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD"), "1"
)
# How the tests' names speak of each op.
WORDS = {
    LOSS: "loss",
    LOGPROBS: "logprobs",
    KL: "kl",
    SOFTMAX: "softmax",
    TOPK: "topk",
    SAMPLE: "sample",
    STEP: "step",
}


def tests_for(op: str | None, tests: list[str]) -> list[str]:
    """The device's tests of `op`: the kernels' first, and mixed, so that a short run meets all."""

    def concerns(test: str) -> bool:
        words = re.findall("[a-z]+", test)
        named = [other for other, word in WORDS.items() if word in words]
        return "[fallback" not in test and (op is None or op in named or not named)

    chosen = [test for test in tests if concerns(test)]
    random.Random(0).shuffle(chosen)
    return sorted(chosen, key=lambda test: "gpu-fallback" in test)


def best_tile(tiles: tuple[Tile, ...], rows: list[Row]) -> Tile | None:
    """The fastest right tile. The rule's choice, the first, yields only beyond the noise."""
    right = [(row, tile) for row, tile in zip(rows, tiles, strict=True) if ran(row)]
    if not right:
        return None
    first, usual = right[0]
    fastest, tile = min(right, key=lambda pair: pair[0].seconds or 0.0)
    bar = (first.seconds or 0.0) * (1 - max(first.spread or 0.0, fastest.spread or 0.0))
    return tile if (fastest.seconds or 0.0) < bar else usual


@dataclass
class Run:
    folder: Path
    device: torch.device
    op: str | None
    cases: list[Case]
    results: Results
    tiny: bool
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def _jobs(
        self, function: Callable[[Any], Any], work: Sequence[Any], deadline: float, **options: Any
    ) -> Iterator[Outcome]:
        return run_jobs(function, work, self.folder / "log.txt", deadline=deadline, **options)

    def _workers(self) -> int:
        cores = len(os.sched_getaffinity(0))
        if self.device.type != "cuda":
            return min(cores, 2)
        # The tests of large offsets each reserve over 4 GiB.
        return max(1, min(cores, torch.cuda.get_device_properties(0).total_memory // (7 * 2**30)))

    def _searches(self) -> dict[Problem, jobs.Bench]:
        searches: dict[Problem, jobs.Bench] = {}
        for case in self.cases:
            if case.op != STEP or (case.graph and not case.backward):
                problem, tiles = jobs.search_space(case, chip_of(self.device))
                bench = jobs.Bench(case, self.device, self._rounds(), tiles=tiles)
                searches.setdefault(problem, bench)
        return searches

    def _rounds(self) -> int:
        return 2 if self.tiny else 9

    def note(self, text: str, problem: bool = False) -> None:
        print(literal(text), flush=True)
        (self.problems if problem else self.notes).append(text)
        self.save_summary()

    def save_summary(self) -> str:
        lines = [f"- {literal(text)}" for text in self.notes]
        lines += [f"- **Problem:** {literal(text)}" for text in self.problems]
        text = "\n\n".join([heading(self.results), "\n".join(lines), table(self.results)]) + "\n"
        (self.folder / "summary.md").write_text(text, encoding="utf-8")
        return text

    def compile(self, deadline: float) -> None:
        """Compile on every core what the later stages, which time, would compile one by one."""
        chip = chip_of(self.device)
        tiles = {job.case: job.tiles for job in self._searches().values()}
        work = [(case, chip, tile) for case in self.cases for tile in tiles.get(case, [None])]
        done = 0
        for job, _, failure in self._jobs(
            jobs.precompile, work, deadline, patience=120,
            workers=len(os.sched_getaffinity(0)), environment={"TRITON_INTERPRET": "0"},
        ):  # fmt: skip
            done += failure is None
            if failure not in (None, NOT_RUN):
                self.note(f"compiling {job[0].name}, tile {job[2]}: {failure}", problem=True)
        self.note(f"Compiled {done} of {len(work)} cases and tiles for {chip.arch}.")

    def test(self, deadline: float) -> None:
        [(_, found, failure)] = self._jobs(jobs.collect_tests, [jobs.SUITE], deadline, patience=120)
        if failure is not None:
            self.note(f"the tests could not be collected: {failure}", problem=True)
            return
        tests = tests_for(self.op, found)[: 4 if self.tiny else None]
        verdicts: dict[str, str] = dict.fromkeys(tests, NOT_RUN)
        record = {"format": FORMAT, "environment": self.results.environment, "tests": verdicts}
        saved = 0.0
        for test, verdict, failure in self._jobs(
            jobs.run_test,
            tests,
            deadline,
            patience=90,
            workers=self._workers(),
            environment=ONE_CORE,
        ):
            verdicts[test] = verdict or (failure if failure == NOT_RUN else f"failed: {failure}")
            if time.monotonic() > saved + 1:
                save_json(self.folder / "tests.json", record)
                saved = time.monotonic()
        save_json(self.folder / "tests.json", record)
        counts = Counter(verdict.partition(":")[0] for verdict in verdicts.values())
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        self.note(f"Tests: {tally}.", problem=counts["failed"] > 0 or counts["passed"] == 0)
        for test in [test for test in tests if verdicts[test].startswith("failed")][:10]:
            self.note(f"{test}: {verdicts[test][-200:]}", problem=True)

    def tune(self, deadline: float) -> None:
        searches = {job: problem for problem, job in self._searches().items()}
        # A simulated chip must not lend its name to a table that a real one would load.
        name = chip_of(self.device).name if self.device.type == "cuda" else "interpreter"
        entries: dict[str, Tile] = {}
        for job, rows, failure in self._jobs(
            jobs.time_tiles, list(searches), deadline, patience=90
        ):
            if failure is not None:
                self.note(f"tuning {job.case.name}: {failure}", problem=failure != NOT_RUN)
                continue
            for tile, row in zip(job.tiles, rows, strict=True):
                verdict = row.note or f"{row.seconds * 1e6:,.1f} µs"
                self.note(f"{job.case.name} with {tile}: {verdict}", problem=not ran(row))
            if (best := best_tile(job.tiles, rows)) is not None:
                entries[searches[job].key()] = best
                save_json(self.folder / "tiles.json", table_as_json({name: entries}))

    def benchmark(self, deadline: float) -> None:
        tiles = self.folder / "tiles.json"
        environment = {"NLM_TILES": str(tiles)} if tiles.exists() else {}

        def timed(work: list[jobs.Bench]) -> Iterator[Outcome]:
            return self._jobs(
                jobs.time_contenders, work, deadline, patience=180, environment=environment
            )

        def bench(case: Case) -> jobs.Bench:
            names = list(contenders_for(case, others=True, gpu=True))
            if self.tiny and self.device.type == "cpu" and COMPILED in names:
                names.remove(COMPILED)  # it would take most of a rehearsal
            return jobs.Bench(case, self.device, self._rounds(), tuple(names))

        work = [bench(case) for case in self.cases]
        broken = []
        for job, rows, failure in timed(work):
            if failure not in (None, NOT_RUN):
                broken.append(job)
            self._record(job.case, rows or [Row(OURS, note=failure or "")])
        for job in broken:
            self._record(job.case, without_culprits(job, timed))
        for case, rows in self.results.cases.items():
            for row in rows:
                if row.contender == OURS and not ran(row):
                    self.note(f"{case.name}: {row.note}", problem=row.note != NOT_RUN)

    def _record(self, case: Case, rows: list[Row]) -> None:
        self.results.cases[case] = rows
        save_json(self.folder / "results.json", self.results.as_json())
        self.save_summary()


def without_culprits(
    job: jobs.Bench, timed: Callable[[list[jobs.Bench]], Iterator[Outcome]]
) -> list[Row]:
    """After a crash or a hang: try each contender alone, then time the survivors together."""
    alone = timed([job._replace(names=(name,), rounds=2) for name in job.names])
    lost = [Row(probe.names[0], note=failure) for probe, _, failure in alone if failure]
    survivors = tuple(name for name in job.names if all(row.contender != name for row in lost))
    [(_, rows, failure)] = timed([job._replace(names=survivors)])
    return (rows or [Row(name, note=failure or "") for name in survivors]) + lost
