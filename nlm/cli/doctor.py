"""Print the versions, the device and each op's backend, and check every kernel."""

import argparse
import json
from typing import Any

import torch

from nlm import torch_private
from nlm.bench import doctor
from nlm.bench.case import DTYPES
from nlm.bench.environment import device_name, untested, versions
from nlm.bench.ops.head import LOSS
from nlm.bench.report.text import figure, literal, markdown
from nlm.cli.arguments import UsageError, add_common, add_op, open_device
from nlm.cli.progress import Progress
from nlm.functional.backends import HAS_TRITON, describe, explain, setting
from nlm.kernels.runtime import tiles

OPS = tuple(dict.fromkeys(case.op for case in doctor.CASES))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_op(parser, OPS, "only this op")
    add_common(parser)


def _backend(device: torch.device, op: str, dtype: str) -> dict[str, str]:
    try:
        kind, loss = getattr(torch, dtype), op == LOSS
        return {"backend": describe(device, kind, loss), "why": explain(device, kind, loss)}
    except (RuntimeError, TypeError, ValueError) as error:
        return {"backend": "none: it raises", "why": str(error)}


def _tables(device: torch.device) -> list[str]:
    entries, damaged = set(), []
    for path in tiles.table_paths():
        try:
            entries |= set(tiles.load_table(path).get(device_name(device), ()))
        except (OSError, ValueError) as error:
            damaged.append(f"{path} is ignored: {error}")
    return [f"{len(entries)} for this device; the cache is {tiles.cache_folder()}", *damaged]


def _layers_note(device: torch.device) -> str:
    from nlm.functional.recurrent.self_check import SWITCH, forced, why_opt_in

    try:
        switch = forced()
    except ValueError as error:
        raise UsageError(str(error)) from error
    if switch is not None:
        return f"; {SWITCH} turns the multi-SM kernel {'on' if switch else 'off'}"
    if where := why_opt_in(device):
        return f"; {where}, large layers launch for each step unless {SWITCH}=1"
    return ""


def _as_text(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    lines += report["notes"]
    lines += [f"Device: {report['device']}", *(f"Tuned tiles: {t}" for t in report["tables"])]
    groups: dict[tuple[str, str], tuple[dict, dict]] = {}
    for op, by_dtype in report["backends"].items():
        for dtype, choice in by_dtype.items():
            ops, dtypes = groups.setdefault((choice["backend"], choice["why"]), ({}, {}))
            ops[op] = dtypes[dtype] = None
    for (backend, why), (ops, dtypes) in groups.items():
        lines.append(f"Backend {backend} for {', '.join(ops)} in {', '.join(dtypes)}: {why}")
    cells = [["Check", "On", "Result", "Error", "Kernels"]]
    for check in report["checks"]:
        result = [check["failure"] or "right", figure(check["error"], "{:.1e}")]
        cells.append([check["name"], check["on"], *result, ", ".join(check["kernels"])])
    failed = sum(check["failure"] is not None for check in report["checks"])
    kernels = {kernel for check in report["checks"] for kernel in check["kernels"]}
    end = f"{len(report['checks'])} checks of {len(kernels)} kernels, and {failed} failed."
    return "\n\n".join(["\n".join(f"- {literal(line)}" for line in lines), markdown(cells), end])


def run(options: argparse.Namespace) -> int:
    try:
        device, _ = open_device(options.device)
    except UsageError as error:
        if str(error).startswith("--device"):
            raise
        # A backend that cannot be had is what this command is for.
        device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    ops = [op for op in OPS if options.op in (None, op)]
    backends = {
        op: {dtype: _backend(device, op, dtype) for dtype in (*DTYPES, "float64")} for op in ops
    }
    usual = _backend(device, LOSS, "float32")["backend"]
    on_gpu = usual.startswith("triton") and device.type == "cuda"
    if on_gpu and explain(device, torch.float32) == "the GPU is supported":
        for op in {"rnn", "gru", "lstm", "slstm"} & set(ops):
            for dtype in DTYPES:
                backends[op][dtype]["why"] += _layers_note(device)

    cpu = torch.device("cpu")
    if on_gpu:  # with the user's own setting, under which a split layer checks itself
        routes = {"GPU": (setting(), device)}
    else:
        routes = {"fallback": ("torch", device if device.type == "cuda" else cpu)}
        routes |= {"interpreter": ("triton", cpu)} if HAS_TRITON else {}
    cases = [case for case in doctor.CASES if case.op in ops]
    checks, progress = [], Progress(len(cases) * len(routes))
    for where, route in routes.items():
        for check in doctor.run_checks(cases, *route):
            checks.append(check._asdict() | {"on": where})
            progress.show(len(checks), check.name)
    report: dict[str, Any] = {"versions": versions(), "device": device_name(device)}
    lost = [f"torch lacks {name}, so {cost}" for name, cost in torch_private.lost.items()]
    report["notes"] = untested(report["versions"]) + lost
    report |= {"tables": _tables(device), "backends": backends, "checks": checks}
    print(json.dumps(report) if options.json else _as_text(report))
    return int(usual.startswith("none") or any(check["failure"] for check in checks))
