"""Several processes give one process's results."""

import importlib.util
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from nlm import functional as F
from nlm.functional.backends import HAS_TRITON
from tests.distributed import data, tensor_parallel, vocabulary
from tests.distributed.launch import torchrun


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize("ranks", [2, 3])
def test_on_the_fallback_and_the_interpreted_kernels(ranks):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""):
        printed = torchrun(ranks, "-m", "tests.distributed.ranks")
    checks = [check.__name__ for check in (*vocabulary.CHECKS, *data.CHECKS)]
    wanted = [(backend, name) for backend in ("torch", "triton") for name in checks]
    assert re.findall(r"passed (\w+) (\w+)", printed) == wanted


@pytest.mark.slow
def test_a_tensor_parallel_head_and_compiled_data_parallel_models():
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        printed = torchrun(2, "-m", "tests.distributed.tensor_parallel")
    assert re.findall(r"passed (\w+)", printed) == [c.__name__ for c in tensor_parallel.CHECKS]


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed():
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES=""):
        printed = torchrun(2, "-m", "tests.distributed.zero")
    assert re.findall(r"passed ZeRO-(\d)", printed) == ["2", "3"]


class Exchanges(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and function.__name__.startswith(
            ("all_", "reduce", "broad")
        ):
            self.sent.append((function.__name__.split(".")[0], args[0].nbytes))
        return function(*args, **(kwargs or {}))


def test_the_bytes_that_the_manual_states():
    """One of 8 ranks, with the llama3-8b head on meta tensors."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    try:
        mesh = init_device_mesh("cpu", (8,))
        x, rows = (
            torch.empty(size, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
            for size in (4096, 128_256 // 8)
        )
        weight = DTensor.from_local(rows, mesh, [Shard(0)])
        with Exchanges() as exchanges:
            target = torch.empty(4096, dtype=torch.int64, device="meta")
            F.linear_cross_entropy(x, weight, target).backward()
    finally:
        dist.destroy_process_group()
    [(first, gathered), (second, reduced)] = exchanges.sent
    assert (first, second) == ("all_gather_into_tensor", "all_reduce")
    manual = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    assert f"| {gathered:,} |" in manual and f"| {reduced:,} |" in manual
