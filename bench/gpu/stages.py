"""The stages of `make gpu`. Each is given its deadline, and does only what its files still lack."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from nlm.bench.case import Case
from nlm.bench.cases import GPU_CASES, HEADLINE_CASES, QUICK, shrink
from nlm.bench.dry_run import Variant
from nlm.bench.gpu import tests
from nlm.bench.gpu.report import Report
from nlm.bench.measure import ran
from nlm.bench.memory import needed_bytes
from nlm.bench.pool import HUNG_SECONDS, NOT_RUN
from nlm.bench.report.text import literal
from nlm.bench.results_file import Results, load_results
from nlm.bench.runner import Runner
from nlm.bench.standing import best_peer, row_of, speed
from nlm.bench.suite import is_missing
from nlm.bench.tune import searches_for
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.tiles import load_table
from nlm.system.files import save_json
from nlm.system.memory import capacity

# Seconds past its deadline: for a command to start, to see that a job has hung, and to save.
GRACE = HUNG_SECONDS + 20


class Stages:
    def __init__(self, folder: Path, device: torch.device, op: str | None, tiny: bool) -> None:
        self.folder, self.device, self.op, self.tiny = folder, device, op, tiny
        self.tiles, self.runner = folder / "tiles.json", Runner(device)
        cases = [case for case in GPU_CASES if op in (None, case.op)]
        self.cases = (
            ([case for case in cases if case.name in QUICK] or cases)[:1] if tiny else cases
        )
        # The others are rows of the benchmark that say why they were not run.
        self.feasible = [
            case
            for case in self.cases
            if not is_missing(case) and needed_bytes(self._as_run(case)) <= capacity(device)
        ]

    def _as_run(self, case: Case) -> Case:
        return shrink(case) if self.runner.interpreted else case

    def _nlm(self, deadline: float, *arguments: object, tuned: bool = True) -> Report:
        """Run a command that sees no tuned table but this folder's, and those that ship."""
        tiles = str(self.tiles) if tuned and self.tiles.exists() else ""
        limit = max(deadline - time.monotonic(), 0) + GRACE
        with tempfile.TemporaryDirectory() as no_cache:
            try:
                done = subprocess.run(
                    [sys.executable, "-m", "nlm", *map(str, arguments)],
                    env=os.environ | {"NLM_TILES": tiles, "NLM_CACHE": no_cache},
                    stdout=subprocess.PIPE, encoding="utf-8", timeout=limit,
                )  # fmt: skip
            except subprocess.TimeoutExpired:
                command = literal(" ".join(map(str, arguments[:4])))
                return Report(f"nlm {command} was killed after {limit:.0f} s.", failed=True)
        return Report(
            done.stdout or f"Status {done.returncode}; see log.txt.", done.returncode != 0
        )

    def _on_cases(
        self, deadline: float, cases: list[Case], *arguments: object, tuned: bool = True
    ) -> Report:
        if not cases:
            return Report("Nothing is left to run.")
        minutes = max(deadline - time.monotonic(), 1) / 60
        names = [word for case in cases for word in ("--case", case.name)]
        return self._nlm(
            deadline, *arguments, *names, "--minutes", minutes, "--verbose", tuned=tuned
        )

    def doctor(self, deadline: float) -> Report:
        return self._nlm(deadline, "doctor", *(["--op", self.cases[0].op] if self.tiny else []))

    def compile(self, deadline: float) -> Report:
        variants = [Variant(self._as_run(case)) for case in self.feasible]
        outcomes = list(Runner(self.device, deadline, verbose=True).compile(variants))
        lines = [f"{sum(not each.failure for each in outcomes)} of {len(variants)} cases compiled."]
        failed = [each for each in outcomes if each.failure not in (None, NOT_RUN)]
        lines += [f"- {each.job.case.name}: {literal(each.failure or '')}" for each in failed]
        left = sum(each.failure == NOT_RUN for each in outcomes)
        return Report("\n".join(lines), bool(failed), left)

    def test(self, deadline: float) -> Report:
        most = 4 if self.tiny else None
        return tests.run_suite(self.folder / "tests.json", self.device, self.op, deadline, most)

    def _cases_to_tune(self) -> list[Case]:
        tables = load_table(self.tiles).values() if self.tiles.exists() else ()
        tuned, gpu = {key for entries in tables for key in entries}, gpu_of(self.device)
        return [
            case
            for case in self.feasible
            if any(s.problem.key() not in tuned for s in searches_for([self._as_run(case)], gpu))
        ]

    def tune(self, deadline: float) -> Report:
        report = self._on_cases(deadline, self._cases_to_tune(), "tune", "--out", self.tiles)
        return report._replace(left=len(self._cases_to_tune()))

    def _bench(
        self, deadline: float, cases: list[Case], effort: list[str], path: Path, tuned: bool
    ) -> Report:
        """Add the cases that `path` lacks to it, or fail if it still has none."""

        def unmeasured() -> list[Case]:
            measured = load_results(path).cases if path.exists() else {}
            done = {case.name for case, rows in measured.items() if ran(row_of(rows))}
            return [case for case in cases if case.name not in done]

        with tempfile.TemporaryDirectory() as folder:
            part, wanted = Path(folder, path.name), unmeasured()
            wanted = wanted if set(wanted) & set(self.feasible) else []
            out = part if path.exists() else path  # which a kill then leaves in place
            report = self._on_cases(deadline, wanted, "bench", *effort, "--out", out, tuned=tuned)
            if part.exists():
                save_json(path, merged(load_results(path), load_results(part)).as_json())
        left = len(set(unmeasured()) & set(self.feasible))
        nothing = 0 < left == len(set(cases) & set(self.feasible))
        return Report(report.text, report.failed or nothing, left)

    def untuned(self, deadline: float) -> Report:
        """The headline cases beside their peers, as a user gets them who has only installed nlm."""
        cases = [case for case in self.cases if case in HEADLINE_CASES] or self.feasible[:1]
        return self._bench(
            deadline, cases, ["--quick"] * self.tiny, self.folder / "untuned.json", tuned=False
        )

    def benchmark(self, deadline: float) -> Report:
        path, effort = self.folder / "results.json", ["--quick" if self.tiny else "--full"]
        report = self._bench(deadline, self.cases, effort, path, tuned=True)
        if path.exists() and importlib.util.find_spec("matplotlib"):
            page = self._nlm(
                deadline, "bench", "--load", path, "--html", self.folder / "report.html"
            )
            report = page if page.failed else report
        return report

    def profile(self, deadline: float) -> Report:
        case = worst_case(self.folder / "results.json") or (self.feasible or self.cases)[0]
        trace = self.folder / "trace.json"
        return self._nlm(deadline, "profile", case.op, "--case", case.name, "--trace", trace)


def merged(earlier: Results, later: Results) -> Results:
    """A case that there was again no time for keeps its earlier rows."""
    for case, rows in later.cases.items():
        if case not in earlier.cases or row_of(rows).note != NOT_RUN:
            earlier.cases[case] = rows
    if earlier.ceilings and later.ceilings:  # each has those of its own cases' dtypes
        earlier.ceilings.flops = later.ceilings.flops | earlier.ceilings.flops
        earlier.ceilings.tf32 = sorted({*earlier.ceilings.tf32, *later.ceilings.tf32})
    earlier.ceilings = earlier.ceilings or later.ceilings
    return earlier


def worst_case(path: Path) -> Case | None:
    """The one in which nlm stands lowest beside its best peer."""
    cases = load_results(path).cases if path.exists() else {}
    speeds = {case: speed(row_of(rows), best_peer(rows)) for case, rows in cases.items()}
    return min(filter(speeds.get, speeds), key=lambda case: speeds[case] or 0.0, default=None)
