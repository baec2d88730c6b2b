"""Time by kernel, from the Chrome trace that `torch.profiler` writes."""

import re
from typing import Any, NamedTuple

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
OPERATOR = re.compile(r"(?!nlm::)\w+::\w+")  # not our ranges, nor autograd's, which enclose these


class Kernel(NamedTuple):
    name: str
    launches: float  # in a step
    seconds: float  # of all those


def _outermost(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`aten::linear` calls `aten::addmm`, and their time counts once."""
    kept = []
    busy_until: dict[object, float] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] >= busy_until.get(event["tid"], event["ts"]):
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            kept.append(event)
    return kept


def kernels_in(trace: dict[str, Any], steps: int, gpu: bool) -> tuple[list[Kernel], float]:
    """The kernels, slowest first, and the seconds of a step in which any ran.

    On a CPU, PyTorch's own operators stand for kernels.
    """
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    if gpu:
        events = [event for event in events if event.get("cat") in DEVICE_WORK]
    else:
        events = _outermost([event for event in events if OPERATOR.fullmatch(event["name"])])
    times: dict[str, list[float]] = {}
    busy, reached = 0.0, float("-inf")
    for event in sorted(events, key=lambda event: event["ts"]):
        times.setdefault(event["name"], []).append(event["dur"])
        end = event["ts"] + event["dur"]
        busy += max(end - max(event["ts"], reached), 0)  # streams may overlap
        reached = max(reached, end)
    kernels = [Kernel(name, len(t) / steps, sum(t) / steps / 1e6) for name, t in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel.seconds), busy / steps / 1e6
