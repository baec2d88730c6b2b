"""Time and memory of closures."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

Call = Callable[[], object]

SAMPLE_SECONDS = 0.01  # quick calls are repeated until a sample is this long
LONGEST_SECONDS = 60.0  # slow calls stop after this long, though not before their third round
GRAPH_CALLS = 20


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range over the median


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_interleaved(
    calls: dict[str, Call],
    device: torch.device,
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Wall time for one call of each. Taking turns spreads drift in clocks and heat over all."""

    def sample(call: Call, repeats: int) -> float:
        wait_for(device)
        start = clock()
        for _ in range(repeats):
            call()
        wait_for(device)
        return (clock() - start) / repeats

    repeats = {name: math.ceil(SAMPLE_SECONDS / sample(call, 1)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    names, end = list(calls), clock() + LONGEST_SECONDS
    for turn in range(rounds):
        if turn >= 3 and clock() > end:
            break
        for name in reversed(names) if turn % 2 else names:
            samples[name].append(sample(calls[name], repeats[name]))
    quartiles = {name: statistics.quantiles(s, method="inclusive") for name, s in samples.items()}
    return {name: Timing(mid, (high - low) / mid) for name, (low, mid, high) in quartiles.items()}


def captured(call: Call) -> Call:
    """GRAPH_CALLS calls as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(GRAPH_CALLS):
            call()
    return graph.replay


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that PyTorch's allocator held during `call`, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))
