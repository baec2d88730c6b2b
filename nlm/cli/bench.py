"""Time nlm's ops beside PyTorch and any installed peers, after checking each one's result."""

import argparse
import json
import time
from pathlib import Path

from nlm.bench import cases, suite
from nlm.bench.case import Case
from nlm.bench.compare import Change, check_comparable, compare, timed_cases
from nlm.bench.environment import describe_environment
from nlm.bench.measure import ran
from nlm.bench.memory import require_room
from nlm.bench.ops import OPS
from nlm.bench.report import tables
from nlm.bench.report.text import markdown
from nlm.bench.results_file import Results, load_results
from nlm.bench.runner import Runner
from nlm.bench.standing import row_of
from nlm.cli import selection
from nlm.cli.arguments import (
    UsageError,
    add_common,
    add_op,
    check_outputs,
    portion,
    require_library,
    tuned_table,
)
from nlm.cli.progress import Progress
from nlm.system.files import save_json, save_text

GPU_SECONDS = 285.0  # the default suite's limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_op(parser, OPS, "only this op")
    selection.add_selection(parser)
    parser.add_argument(
        "--sampled-backward", type=portion, metavar="SHARE", help="also time the loss with this"
    )
    effort = parser.add_mutually_exclusive_group()
    effort.add_argument("--quick", action="store_true", help="a few cases, beside PyTorch alone")
    effort.add_argument("--full", action="store_true", help="every case and peer, for longer")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also save the results as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also save a report with charts")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show a saved run; time nothing")
    parser.add_argument(
        "--compare", type=Path, metavar="OLD", help="exit with 1 if nlm is slower than in that file"
    )
    selection.add_limits(parser)
    add_common(parser)


def _load(path: Path) -> Results:
    try:
        return load_results(path)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _check_files(options: argparse.Namespace) -> None:
    inputs = [options.load, options.compare, tuned_table()]
    check_outputs({"--out": options.out, "--html": options.html}, inputs)
    if options.html:
        require_library("matplotlib", "--html")


def _check_comparable(path: Path, old: Results, new: Results, chosen: list[Case]) -> None:
    try:
        check_comparable(old, new, chosen)
    except ValueError as error:
        raise UsageError(f"cannot compare with {path}: {error}") from error


def _narrowed(options: argparse.Namespace) -> bool:
    names = ("op", "case", "shape", "dtype", "forward_only", "quick", "full")
    return any(getattr(options, name) for name in names)


def _cases(options: argparse.Namespace, runner: Runner, old: Results | None) -> list[Case]:
    if old is not None and not _narrowed(options):
        return timed_cases(old)
    chosen = selection.select(options, runner.device.type == "cuda", options.full)
    if options.quick and not (options.case or options.shape):
        chosen = [case for case in chosen if case.name in cases.QUICK] or chosen[:1]
    chosen = selection.for_interpreter(chosen, options, runner)
    # Among several, a case that is too large gets a row that says so.
    for case in chosen if options.shape or len(options.case or ()) == 1 else ():
        require_room(case, runner.device)
    return chosen


def _measure(options: argparse.Namespace, old: Results | None) -> Results:
    runner = selection.open_runner(options)
    chosen, results = _cases(options, runner, old), Results(describe_environment(runner.device))
    if old is not None:
        _check_comparable(options.compare, old, results, chosen)
    elif runner.device.type == "cuda" and not (_narrowed(options) or options.minutes):
        runner.deadline = time.monotonic() + GPU_SECONDS
    effort = suite.QUICK if options.quick else suite.FULL if options.full else suite.DEFAULT
    progress = Progress(len(chosen))
    progress.show(0, "ceilings")
    for done, case in enumerate(suite.run_suite(chosen, effort, runner, results), start=1):
        if options.out:
            save_json(options.out, results.as_json())
        progress.show(done, case.name)
    return results


def _comparison(changes: list[Change]) -> str:
    worse = sum(change.is_regression for change in changes)
    tally = f"{worse} of {len(changes)} cases failed, or are slower beyond the noise."
    return f"{markdown(tables.changes(changes))}\n\n{tally}"


def run(options: argparse.Namespace) -> int:
    _check_files(options)
    old = options.compare and _load(options.compare)
    if options.load:
        if _narrowed(options):
            raise UsageError("--load shows a whole file, and takes no choice of cases")
        results = _load(options.load)
        if old:
            _check_comparable(options.compare, old, results, list(results.cases))
        if options.out:
            save_json(options.out, results.as_json())
    else:
        results = _measure(options, old)
    changes = compare(old, results) if old else []

    if options.json:
        comparison = {"changes": [change._asdict() for change in changes]} if old else {}
        print(json.dumps(results.as_json() | comparison))
    else:
        print("\n\n".join([tables.as_markdown(results), *([_comparison(changes)] if old else [])]))
    if options.html:
        from nlm.bench.report.page import page

        save_text(options.html, page(results, changes))
    ours = [] if options.load else [row_of(rows) for rows in results.cases.values()]
    failed = any(not ran(row) and not row.note.startswith("not run") for row in ours)
    return int(failed or any(change.is_regression for change in changes))
