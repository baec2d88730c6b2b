"""The benchmark's cases under pytest-benchmark: `pytest bench/`."""

from typing import Any

import pytest
import torch

from nlm.bench import timer
from nlm.bench.case import EAGER, OURS, Case
from nlm.bench.cases import CPU_CASES, GPU_CASES
from nlm.bench.memory import refuse_to_swap, require_room
from nlm.bench.ops import OPS

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


@pytest.mark.parametrize("contender", [OURS, EAGER], ids=["ours", "eager"])
@pytest.mark.parametrize("case", GPU_CASES if GPU else CPU_CASES, ids=lambda case: case.name)
def test_speed(benchmark: Any, case: Case, contender: str) -> None:
    """A `-graph` case times GRAPH_CALLS steps at once."""
    try:
        require_room(case, DEVICE)
        refuse_to_swap(case, contender, DEVICE)
    except MemoryError as error:
        pytest.skip(str(error))
    op = OPS[case.op]
    if op.needs:
        pytest.importorskip(op.needs)
    step = op.contenders(case, GPU)[contender](case, op.tensors(case, DEVICE))
    assert all(result.isfinite().all() for result in step())
    call = timer.captured(step) if case.graph else step

    def finished_call() -> None:
        call()
        timer.wait_for(DEVICE)

    finished_call()
    benchmark.group = case.name
    benchmark.extra_info["steps"] = timer.GRAPH_CALLS if case.graph else 1
    benchmark(finished_call)
