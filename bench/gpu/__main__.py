"""Check, test, tune, benchmark and profile on a GPU within a time limit. Works offline."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import nlm
from nlm.bench.case import Case
from nlm.bench.cases import GPU_CASES, QUICK, shrink
from nlm.bench.dry_run import Variant
from nlm.bench.gpu import tests
from nlm.bench.ops import OPS
from nlm.bench.pool import NOT_RUN
from nlm.bench.report.text import literal
from nlm.bench.results_file import load_results
from nlm.bench.runner import Runner
from nlm.bench.standing import best_peer, row_of, speed
from nlm.system.files import save_text

FILES = ("summary.md", "tests.json", "tiles.json", "results.json", "log.txt")
# Each stage's share of the time. What one leaves goes to those after it.
SHARES = {"doctor": 0.7, "compile": 0.8, "test": 2.5, "tune": 1.5, "benchmark": 4.0, "profile": 0.5}
GRACE = 20.0  # seconds for a command to start, and to save


class Visit:
    """Each stage is given its deadline, and gives whether all went well, and what to report."""

    def __init__(self, folder: Path, device: torch.device, op: str | None, tiny: bool) -> None:
        self.folder, self.device, self.op, self.tiny = folder, device, op, tiny
        cases = [case for case in GPU_CASES if op in (None, case.op)]
        self.cases = (
            ([case for case in cases if case.name in QUICK] or cases)[:1] if tiny else cases
        )

    def nlm(self, deadline: float, *arguments: object) -> tuple[bool, str]:
        tiles = self.folder / "tiles.json"
        settings = {"NLM_BACKEND": "triton"} | ({"NLM_TILES": str(tiles)} if tiles.exists() else {})
        try:
            done = subprocess.run(
                [sys.executable, "-m", "nlm", *map(str, arguments)],
                env=os.environ | settings, stdout=subprocess.PIPE, encoding="utf-8",
                timeout=max(deadline - time.monotonic(), 0) + GRACE,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return True, NOT_RUN
        return done.returncode == 0, done.stdout or f"Status {done.returncode}; see log.txt."

    def limited(self, deadline: float, *arguments: object) -> tuple[bool, str]:
        minutes = max(deadline - time.monotonic(), 1) / 60
        cases = [word for case in self.cases for word in ("--case", case.name)]
        return self.nlm(deadline, *arguments, *cases, "--minutes", minutes, "--verbose")

    def doctor(self, deadline: float) -> tuple[bool, str]:
        return self.nlm(deadline, "doctor", *(["--op", self.cases[0].op] if self.tiny else []))

    def compile(self, deadline: float) -> tuple[bool, str]:
        variants = [Variant(shrink(case) if self.tiny else case) for case in self.cases]
        outcomes = list(Runner(self.device, deadline, verbose=True).compile(variants))
        lines = [f"{sum(not each.failure for each in outcomes)} of {len(variants)} cases compiled."]
        failed = [each for each in outcomes if each.failure not in (None, NOT_RUN)]
        lines += [f"- {each.job.case.name}: {literal(each.failure)}" for each in failed]
        return not failed, "\n".join(lines)

    def test(self, deadline: float) -> tuple[bool, str]:
        most = 4 if self.tiny else None
        return tests.run_suite(self.folder / "tests.json", self.device, self.op, deadline, most)

    def tune(self, deadline: float) -> tuple[bool, str]:
        return self.limited(deadline, "tune", "--out", self.folder / "tiles.json")

    def benchmark(self, deadline: float) -> tuple[bool, str]:
        page = ["--html", self.folder / "report.html"] * bool(
            importlib.util.find_spec("matplotlib")
        )
        effort = "--quick" if self.tiny else "--full"
        return self.limited(deadline, "bench", effort, "--out", self.folder / "results.json", *page)

    def profile(self, deadline: float) -> tuple[bool, str]:
        case = worst_case(self.folder / "results.json") or self.cases[0]
        trace = self.folder / "trace.json"
        return self.nlm(deadline, "profile", case.op, "--case", case.name, "--trace", trace)


def worst_case(path: Path) -> Case | None:
    """The one in which nlm stands lowest beside its best peer."""
    cases = load_results(path).cases if path.exists() else {}
    speeds = {case: speed(row_of(rows), best_peer(rows)) for case, rows in cases.items()}
    return min(filter(speeds.get, speeds), key=lambda case: speeds[case] or 0.0, default=None)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nlm.bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--op", choices=OPS, help="only this op")
    parser.add_argument("--stage", choices=SHARES, action="append", help="only these stages")
    parser.add_argument("--minutes", type=float, default=9.0, help="the time limit (default: 9)")
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse on one case, interpreted if there is no GPU"
    )
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes

    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, and must be positive")
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
    elif options.tiny:
        device, os.environ["TRITON_INTERPRET"] = torch.device("cpu"), "1"
    else:
        parser.error(f"torch {torch.__version__} finds no GPU; --tiny rehearses without one")
    if earlier := [name for name in FILES if (options.out / name).exists()]:
        parser.error(f"{options.out} already holds {earlier[0]}; choose another folder")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        log = (options.out / "log.txt").open("ab")
    except OSError as error:
        parser.error(str(error))
    os.dup2(log.fileno(), 2)  # for this process, and every one that it starts

    visit = Visit(options.out.resolve(), device, options.op, options.tiny)
    shares = {stage: SHARES[stage] for stage in SHARES if stage in (options.stage or SHARES)}
    sections, status = [], 0
    for stage in list(shares):
        now = time.monotonic()
        deadline = now + (end - now) * shares[stage] / sum(shares.values())
        with nlm.backend("triton"):
            well, text = getattr(visit, stage)(deadline)
        del shares[stage]
        status |= not well
        sections.append(f"## {stage}{'' if well else ': FAILED'}\n\n{text.strip()}\n")
        print(sections[-1], flush=True)
        save_text(options.out / "summary.md", "\n".join(sections))
    return status


if __name__ == "__main__":
    sys.exit(main())
