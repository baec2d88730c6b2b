"""The benchmark's cases under pytest-benchmark: `pytest bench/`."""

from typing import Any

import pytest
import torch

from nlm.bench.cases import CPU_CASES, GPU_CASES, Case, eager_cases, make_tensors, stepper
from nlm.bench.contenders import eager, ours
from nlm.bench.timer import wait_for

GPU = torch.cuda.is_available()
CASES = eager_cases(GPU_CASES if GPU else CPU_CASES)


@pytest.mark.parametrize("contender", [ours, eager])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_speed(benchmark: Any, case: Case, contender: Any) -> None:
    device = torch.device("cuda" if GPU else "cpu")
    tensors = make_tensors(case, device)
    try:
        step = stepper(contender(case, tensors), tensors)
    except MemoryError as error:
        pytest.skip(str(error))

    def finished_step() -> list[torch.Tensor]:
        results = step()
        wait_for(device)
        return results

    finished_step()
    benchmark.group = case.name
    assert all(result.isfinite().all() for result in benchmark(finished_step))
