"""What a case would launch on a GPU that need not be present."""

from typing import Any

from nlm.bench.case import Case
from nlm.bench.dry_run import Variant, compile_case
from nlm.bench.report.text import figure, markdown
from nlm.kernels.runtime.events import Launch, routes_in
from nlm.kernels.runtime.gpus import GPUSpec
from nlm.kernels.runtime.occupancy import occupancy
from nlm.kernels.runtime.tiles import Choice

PRODUCTS = ("tcgen05.mma", "wgmma", "mma.sync", "v_mfma")


def inspect_case(job: tuple[Case, GPUSpec]) -> dict[str, Any]:
    case, gpu = job
    events, compiled = compile_case(Variant(case), gpu)
    kernels: dict[object, dict[str, Any]] = {}
    launches = (event for event in events if isinstance(event, Launch))
    for launch, kernel in zip(launches, compiled, strict=True):
        resident = occupancy(gpu, kernel.warps, kernel.registers, kernel.shared_memory)
        facts = {
            "name": kernel.name,
            "launches": 0,
            "programs": launch.programs,
            "warps": kernel.warps,
            "registers": kernel.registers,
            "shared_memory": kernel.shared_memory,
            "spilled_bytes": kernel.spilled,
            "occupancy": resident and resident._asdict(),
            "tensor_cores": next((name for name in PRODUCTS if name in kernel.assembly), None),
        }
        kernels.setdefault((kernel, launch.programs), facts)["launches"] += launch.times
    tiles = {e.problem.key(): str(e.tile) for e in events if isinstance(e, Choice)}
    target = {"target": gpu.arch, "chip": gpu.name, "plan": routes_in(events), "tiles": tiles}
    return target | {"kernels": list(kernels.values())}


def as_text(report: dict[str, Any]) -> str:
    lines = [f"- Compiled for {report['target']} ({report['chip']}). Nothing ran or was timed."]
    lines += [f"- Route: {report['plan']}"] * bool(report["plan"])
    lines += [f"- Tile of {key}: {tile}" for key, tile in report["tiles"].items()]
    header = ["Kernel", "Launches", "Programs", "Warps", "Registers", "Shared memory", "Spills"]
    cells = [[*header, "Occupancy", "Limited by", "Tensor cores"]]
    for k in report["kernels"]:
        resident = k["occupancy"] or {}
        counts = [f"{k[name]:,}" for name in ("launches", "programs", "warps", "registers")]
        sizes = [f"{k['shared_memory'] / 1024:.1f} KiB", f"{k['spilled_bytes']} B"]
        room = [figure(resident.get("share"), "{:.0%}"), resident.get("limit", "")]
        cells.append([k["name"], *counts, *sizes, *room, k["tensor_cores"] or ""])
    return "\n".join([*lines, "", markdown(cells), "", "PyTorch's own launches are not listed."])
