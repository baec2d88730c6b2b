"""Check, test, tune, benchmark and profile on a GPU within a time limit. Works offline."""

import argparse
import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch

import nlm
from nlm.bench.environment import describe_environment
from nlm.bench.gpu.report import Report
from nlm.bench.gpu.stages import Stages
from nlm.bench.ops import OPS
from nlm.bench.report.text import literal
from nlm.system.files import save_text

RECORDS = ("tests.json", "untuned.json", "results.json")  # these say where they were made
FILES = ("summary.md", "tiles.json", "log.txt", *RECORDS)
# Each stage's share of the time. What one leaves goes to those after it.
SHARES = {
    "doctor": 7,
    "untuned": 33,
    "compile": 7,
    "test": 20,
    "tune": 10,
    "benchmark": 18,
    "profile": 5,
}


def why_not_resume(folder: Path, device: torch.device) -> str | None:
    """One file must not mix the results of two GPUs, or of two versions of the code."""
    now = describe_environment(device)
    for path in filter(Path.exists, (folder / name for name in RECORDS)):
        try:
            then = dict(json.loads(path.read_text(encoding="utf-8-sig"))["environment"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"{path} cannot be read: {error!r}"
        for fact in ("device", "commit", "versions"):
            if then.get(fact) != now[fact]:
                return f"{path} has the {fact} {then.get(fact)}, and this run has {now[fact]}"
    return None


def run_stages(stages: Stages, names: list[str], end: float) -> int:
    """The summary of a resumed run follows that of the runs before it."""
    summary, failed, left = stages.folder / "summary.md", False, 0
    sections = [summary.read_text(encoding="utf-8"), "# Resumed\n"] if summary.exists() else []
    shares = {stage: share for stage, share in SHARES.items() if stage in names}
    for stage in list(shares):
        now = time.monotonic()
        deadline = now + (end - now) * shares[stage] / sum(shares.values())
        try:
            report = getattr(stages, stage)(deadline)
        except Exception as error:  # noqa: BLE001 (the stage has failed, and the others still run)
            traceback.print_exc()
            report = Report(f"{literal(repr(error))}; log.txt has the traceback.", failed=True)
        del shares[stage]
        failed, left = failed or report.failed, left + report.left
        sections.append(report.section(stage))
        print(sections[-1], flush=True)
        save_text(summary, "\n".join(sections))
    if left:
        print("The run is incomplete. The same command with --resume goes on with it.")
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nlm.bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--op", choices=OPS, help="only this op")
    parser.add_argument("--stage", choices=SHARES, action="append", help="only these stages")
    parser.add_argument("--minutes", type=float, default=9.0, help="the time limit (default: 9)")
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse on one case, interpreted if there is no GPU"
    )
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes

    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, and must be positive")
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", 0), "auto"
    elif options.tiny:
        device, backend, os.environ["TRITON_INTERPRET"] = torch.device("cpu"), "triton", "1"
    else:
        parser.error(f"torch {torch.__version__} finds no GPU; --tiny rehearses without one")
    os.environ["NLM_BACKEND"] = backend  # for the commands
    earlier = [name for name in FILES if (options.out / name).exists()]
    if earlier and not options.resume:
        parser.error(f"{options.out} already holds {earlier[0]}; give --resume or another folder")
    if options.resume and not earlier:
        parser.error(f"{options.out} holds no run to resume")
    if options.resume and (why := why_not_resume(options.out, device)):
        parser.error(f"cannot resume: {why}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        log = (options.out / "log.txt").open("ab")
    except OSError as error:
        parser.error(str(error))
    os.dup2(log.fileno(), 2)  # for this process, and every one that it starts

    with nlm.backend(backend):
        stages = Stages(options.out.resolve(), device, options.op, options.tiny)
        return run_stages(stages, options.stage or list(SHARES), end)


if __name__ == "__main__":
    sys.exit(main())
