"""Search for the fastest right tiles on this GPU, and save them for later runs."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

from nlm.bench import tune
from nlm.bench.measure import ran
from nlm.bench.memory import needed_bytes, require_room
from nlm.bench.ops import OPS
from nlm.bench.report.text import duration, figure, markdown
from nlm.cli import selection
from nlm.cli.arguments import UsageError, add_common, add_op, check_outputs
from nlm.cli.progress import Progress
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.gpus import gpu_of
from nlm.system.files import save_json
from nlm.system.memory import capacity

EXCUSED = ("not run", "unsupported")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_op(parser, OPS, "only this op")
    selection.add_selection(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="add to this table, not the cache")
    selection.add_limits(parser)
    add_common(parser)


def _table_at(path: Path) -> tiles.Table:
    try:
        return tiles.load_table(path) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"--out is {path}, which nlm leaves as it is: {error}") from error


def _open_cache() -> Path:
    folder = tiles.cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        way_out = "set NLM_CACHE to another folder, or give --out"
        raise UsageError(f"cannot write to {folder}: {error.strerror}; {way_out}") from error
    return folder


def _as_text(findings: list[tune.Finding]) -> str:
    cells = [["Problem", "Case", "Tile", "Time", "Spread", "Verdict"]]
    for search, rows, best in findings:
        for tile, row in zip(search.tiles, rows, strict=True):
            verdict = "; ".join(filter(None, ["chosen" * (tile == best), row.note]))
            times = [duration(row.seconds), figure(row.spread, "{:.0%}")]
            cells.append([str(search.problem), search.case.name, str(tile), *times, verdict])
    return markdown(cells) if findings else "These shapes have one candidate tile each."


def run(options: argparse.Namespace) -> int:
    runner = selection.open_runner(options)
    if runner.backend == "torch":
        raise UsageError(f"{runner.device} runs no kernel to tune; `nlm doctor` says why")
    check_outputs({"--out": options.out})
    if options.out:
        _table_at(options.out)
    # A simulated GPU must not lend its name to a table that a real one would load.
    gpu = gpu_of(runner.device)
    name = "interpreter" if runner.interpreted else gpu.name
    cache = None if options.out or runner.interpreted else _open_cache()

    cases = selection.for_interpreter(selection.select(options, gpu=True), options, runner)
    for case in cases if options.shape else ():
        require_room(case, runner.device)
    cases = [case for case in cases if needed_bytes(case) <= capacity(runner.device)]
    searches, findings = tune.searches_for(cases, gpu), []
    progress = Progress(len(searches))
    for finding in tune.run_searches(searches, runner):
        findings.append(finding)
        key = finding.search.problem.key()
        if finding.best and cache:
            tune.save_entry(cache, name, key, finding.best)
        elif finding.best and options.out:
            table = _table_at(options.out)
            table.setdefault(name, {})[key] = finding.best
            save_json(options.out, tiles.table_as_json(table))
        progress.show(len(findings), str(finding.search.problem))

    saved, count = cache or options.out, sum(bool(finding.best) for finding in findings)
    if options.json:
        problems = {
            search.problem.key(): {"tile": best and best.as_json(), "rows": list(map(asdict, rows))}
            for search, rows, best in findings
        }
        print(json.dumps({"chip": name, "saved": saved and str(saved), "problems": problems}))
    else:
        end = f"Saved {count} tiles for {name} in {saved}." if saved else "Nothing was saved."
        print(f"{_as_text(findings)}\n\n{end}")
    rows = [row for finding in findings for row in finding.rows]
    return int(any(not ran(row) and not row.note.startswith(EXCUSED) for row in rows))
