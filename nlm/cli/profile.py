"""Show where an op's time goes, or what it would launch on a GPU that is not here."""

import argparse
import json
import math
import shutil
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nlm.bench.case import Case
from nlm.bench.environment import describe_environment
from nlm.bench.memory import require_room
from nlm.bench.ops import OPS
from nlm.bench.pool import run_jobs
from nlm.bench.profile import live, nsight, offline
from nlm.bench.report.tables import work_in_words
from nlm.bench.report.text import heading, literal
from nlm.bench.suite import is_missing
from nlm.cli import selection
from nlm.cli.arguments import UsageError, add_common, add_op, check_outputs, tuned_table
from nlm.functional.backends import HAS_TRITON
from nlm.kernels.runtime.gpus import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_op(parser, OPS, "(default: linear_cross_entropy)")
    selection.add_selection(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--trace", type=Path, metavar="FILE", help="(default: a temporary file)")
    mode.add_argument("--target", choices=TARGETS, help="compile for this GPU, present or not")
    mode.add_argument("--ncu", action="store_true", help="run under Nsight Compute")
    add_common(parser)


def _one_case(options: argparse.Namespace, gpu: bool) -> Case:
    if len(options.case or ()) > 1 or len(options.shape or ()) > 1:
        raise UsageError("a profile is of one --case and one --shape")
    return replace(selection.select(options, gpu)[0], graph=False)


def _temporary(name: str) -> Path:
    return Path(tempfile.mkdtemp(prefix="nlm-profile-"), name)


def _show(options: argparse.Namespace, case: Case, report: dict[str, Any], text: str) -> None:
    title = f"{case.name}: {work_in_words(case)}"
    print(json.dumps({"case": asdict(case)} | report) if options.json else f"{title}\n\n{text}")


def _on_paper(options: argparse.Namespace) -> int:
    if not HAS_TRITON:
        raise UsageError("--target needs Triton, which is not installed")
    case = _one_case(options, gpu=True)
    [(_, report, failure)] = run_jobs(
        offline.inspect_case, [(case, TARGETS[options.target])],
        deadline=math.inf, patience=600, hung_after=600,
        environment={"TRITON_INTERPRET": "0"},
    )  # fmt: skip
    if failure:
        print(f"nlm profile: {case.name} on {options.target}: {failure}", file=sys.stderr)
        return 1
    _show(options, case, report, offline.as_text(report))
    return 0


def run(options: argparse.Namespace) -> int:
    if options.target:
        return _on_paper(options)
    check_outputs({"--trace": options.trace}, [tuned_table()])
    runner = selection.open_runner(options)
    device = runner.device
    [case] = selection.for_interpreter([_one_case(options, device.type == "cuda")], options, runner)
    require_room(case, device)
    if is_missing(case):
        raise UsageError(f"{case.op} needs {OPS[case.op].needs}, which is not installed")
    environment = describe_environment(device)
    if options.ncu:
        if (ncu := shutil.which("ncu")) is None:
            raise UsageError("--ncu needs Nsight Compute, and there is no `ncu` on the PATH")
        if device.type != "cuda":
            raise UsageError(f"--ncu needs an NVIDIA GPU, and the device is {device}")
        saved = _temporary(f"{case.op}.ncu-rep")
        done = nsight.run_ncu(ncu, case, device, saved)
        end = f"ncu failed with status {done.returncode}" if done.returncode else f"Saved {saved}"
        report = {"environment": environment, "report": str(saved), "text": done.stdout}
        _show(options, case, report, f"{done.stdout}\n{end}")
        return int(done.returncode != 0)
    trace = options.trace or _temporary("trace.json")
    report = live.profile_case(case, device, trace, timed=not runner.interpreted)
    text = f"{literal(heading(environment))}\n\n{live.as_text(report)}"
    _show(options, case, {"environment": environment} | report, text)
    return 0
