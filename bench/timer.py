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
# The rounds after which to ask whether the result is clear. Asking seldom keeps chance from saying
# so.
LOOKS = (6, 12, 24, 48, 96, 192)
GRAPH_CALLS = 20


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range over the median
    least: float
    rounds: list[float]


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_interleaved(
    calls: dict[str, Call],
    device: torch.device,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    decided: Callable[[dict[str, Timing]], bool] = lambda _: False,
) -> dict[str, Timing]:
    """Wall time for one call of each, from rounds that go on until `decided`, or about `seconds`.

    Taking turns spreads drift in clocks and heat over all. The calls must be warm.
    """

    def sample(call: Call, repeats: int) -> float:
        wait_for(device)
        start = clock()
        for _ in range(repeats):
            call()
        wait_for(device)
        return (clock() - start) / repeats

    end = clock() + seconds
    repeats = {name: math.ceil(SAMPLE_SECONDS / sample(call, 1)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}

    def timings() -> dict[str, Timing]:
        return {name: _summarise(times) for name, times in samples.items()}

    for turn in range(LOOKS[-1]):
        if turn >= LOOKS[0] and (clock() > end or (turn in LOOKS and decided(timings()))):
            break
        for name in reversed(calls) if turn % 2 else calls:
            samples[name].append(sample(calls[name], repeats[name]))
    return timings()


def _summarise(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median, min(times), [float(f"{t:.4g}") for t in times])


def captured(call: Call) -> Call:
    """GRAPH_CALLS calls as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(GRAPH_CALLS):
            call()

    def replay(keep_alive: Call = call) -> None:
        """A graph holds addresses, and not the tensors that `call` owns."""
        graph.replay()

    return replay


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
