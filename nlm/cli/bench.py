"""Time nlm's ops beside PyTorch and any installed peers, after checking each one's result."""

import argparse
import json
from pathlib import Path

import torch

from nlm.bench import cases, report
from nlm.bench.contenders import OURS, contenders_for
from nlm.bench.measure import Row, measure, ran
from nlm.bench.results_file import Results, describe_environment, save_json
from nlm.cli.arguments import UsageError, add_common, open_device
from nlm.cli.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", choices=cases.OPS, help="only this op")
    parser.add_argument("--quick", action="store_true", help="small cases, beside PyTorch alone")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also save the results as JSON")
    add_common(parser)


def run(options: argparse.Namespace) -> int:
    device, backend = open_device(options.device)
    if device.type not in ("cpu", "cuda"):  # the float64 check needs one of these
        if options.device:
            raise UsageError(f"--device is {options.device}, and the benchmark needs cpu or cuda")
        device, backend = open_device("cpu")
    on_gpu = device.type == "cuda"
    chosen = cases.select(cases.GPU_CASES if on_gpu else cases.CPU_CASES, options.op, options.quick)
    if backend.endswith("interpreted"):
        chosen = [cases.shrink(case) for case in chosen]
    if options.out and (options.out.is_dir() or not options.out.parent.is_dir()):
        raise UsageError(f"--out is {options.out}, and needs to be a file in a folder that exists")

    results, progress = Results(describe_environment(device)), Progress(len(chosen))
    for done, case in enumerate(chosen, start=1):
        contenders = contenders_for(case, others=not options.quick, gpu=on_gpu)
        rounds = (3 if options.quick else 9) * (
            7 if case.op in (cases.STEP, *cases.DECODING) else 1
        )
        try:
            results.cases[case] = measure(case, contenders, device, rounds)
        except torch.OutOfMemoryError:
            results.cases[case] = [Row(OURS, note="the case's float64 check ran out of memory")]
        if options.out:
            save_json(options.out, results.as_json())
        progress.show(done, case.name)
    if options.json:
        print(json.dumps(results.as_json()))
    else:
        print(f"{report.heading(results)}\n\n{report.table(results)}")
    rows = [row for rows in results.cases.values() for row in rows if row.contender == OURS]
    return 0 if all(ran(row) for row in rows) else 1
