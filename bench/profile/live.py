"""A case under `torch.profiler`."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from nlm.bench.case import Case
from nlm.bench.ceilings import measure_ceilings
from nlm.bench.ops import OPS
from nlm.bench.profile.trace import kernels_in
from nlm.bench.report.text import duration, figure, markdown
from nlm.bench.timer import time_interleaved, wait_for
from nlm.kernels.runtime.events import Launch, listening, routes_in
from nlm.system.files import replacing

STEPS = 3
SHOWN = 15  # kernels
FAR = 0.25  # of a ceiling. Below this, that ceiling is not what holds the work back.
BOUNDS = {
    "host": "the host: Python and launches take longer than the kernels",
    "compute": "compute: the matmuls come nearest to their ceiling",
    "memory": "memory: the traffic comes nearest to its ceiling",
    "latency": "latency: the kernels are far from both ceilings, so too small or waiting",
}


def bound_of(wall: float, busy: float, limits: dict[str, float]) -> str:
    if busy < wall / 2:
        return "host"
    nearest = max(limits, key=limits.__getitem__)
    return nearest if limits[nearest] > FAR * busy else "latency"


def profile_case(case: Case, device: torch.device, trace: Path, timed: bool) -> dict[str, Any]:
    """Unless `timed`, which interpreted kernels are not, it gives only what was launched."""
    op, gpu = OPS[case.op], device.type == "cuda"
    step = op.entrant(op.ours)(case, op.tensors(case, device))
    with listening() as events:
        step()
    report: dict[str, Any] = {"plan": routes_in(events), "trace": str(trace)}

    # The profiler slows the host, so wall time is taken without it.
    wall = time_interleaved({"": step}, device, 0.5)[""].seconds if timed else None
    steps = STEPS if timed else 1
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpu]) as profiler:
        for _ in range(steps):
            with record_function(f"nlm::{case.op}"):
                step()
        wait_for(device)
    with replacing(trace) as draft:
        profiler.export_chrome_trace(str(draft))
        if not draft.exists():  # the profiler only logs a failure, and leaves its own draft
            Path(f"{draft}.tmp").unlink(missing_ok=True)
            raise OSError("the profiler could not save it; is the disk full?")
        recorded = json.loads(draft.read_text(encoding="utf-8"))
    if wall is None:
        launches: dict[str, int] = {}
        for event in events:
            if isinstance(event, Launch):
                launches[event.kernel] = launches.get(event.kernel, 0) + event.times
        rows = [{"name": name, "launches": n, "seconds": None} for name, n in launches.items()]
        return report | {"kernels": rows, "launches": sum(launches.values()), "seconds": None}

    kernels, busy = kernels_in(recorded, steps, gpu)
    if not kernels:
        raise OSError("torch.profiler recorded no kernel; another tool may hold CUPTI")
    if not gpu:  # host and kernels are one clock there, so both come from the same steps
        marks = (e["dur"] for e in recorded["traceEvents"] if e["name"] == f"nlm::{case.op}")
        scale = wall / (sum(marks) / steps / 1e6)
        kernels, busy = [k._replace(seconds=k.seconds * scale) for k in kernels], busy * scale
    work, ceilings = op.work(case), measure_ceilings([case], device)
    return report | {
        "kernels": [kernel._asdict() for kernel in kernels],
        "launches": sum(kernel.launches for kernel in kernels),
        "seconds": wall,
        "kernel_seconds": busy,
        "host_seconds": max(wall - busy, 0.0),
        "tflops": work.flops / wall / 1e12,
        "ceiling_tflops": ceilings.flops_for(case) / 1e12,
        "gigabytes_per_second": work.bytes / wall / 1e9,
        "ceiling_gigabytes_per_second": ceilings.bandwidth / 1e9,
        "bound": bound_of(wall, busy, ceilings.limits(case)),
    }


def as_text(report: dict[str, Any]) -> str:
    wall, kernels = report["seconds"], report["kernels"]
    cells = [["Kernel", "Launches", "Time", "Share"]]
    for kernel in kernels[:SHOWN]:
        share = figure(wall and kernel["seconds"] / wall, "{:.1%}")
        times = [f"{kernel['launches']:g}", duration(kernel["seconds"]), share]
        cells.append([kernel["name"][:70], *times])
    lines = [f"- Route: {report['plan']}"] * bool(report["plan"])
    lines.append(f"- Launches: {report['launches']:g}, of {len(kernels)} kinds")
    if wall is None:
        lines.append("- No times: the interpreter's are not a speed")
    else:
        lines += [
            f"- Time: {duration(wall)} a step, of which {duration(report['host_seconds'])} "
            f"({report['host_seconds'] / wall:.0%}) is host overhead",
            f"- Compute: {report['tflops']:,.3g} of {report['ceiling_tflops']:,.3g} TFLOP/s",
            f"- Memory: {report['gigabytes_per_second']:,.1f} of "
            f"{report['ceiling_gigabytes_per_second']:,.1f} GB/s, counting what must move",
            f"- Bound by {BOUNDS[report['bound']]}",
        ]
    lines.append(f"- Trace, which ui.perfetto.dev opens: {report['trace']}")
    return markdown(cells) + "\n\n" + "\n".join(lines)
