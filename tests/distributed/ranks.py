"""The program that torchrun starts. Rank 0 prints each check that passed."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import nlm
from tests.conftest import Route, watch_kernels
from tests.distributed import data, vocabulary

if __name__ == "__main__":
    warnings.filterwarnings("error", "nlm did not fuse")
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for backend in ("torch", "triton"):
        route = Route(backend == "triton", "cpu")
        with nlm.backend(backend), pytest.MonkeyPatch.context() as patch:
            if route.kernels:
                watch_kernels(route, patch)
            for check in (*vocabulary.CHECKS, *data.CHECKS):
                torch.manual_seed(0)
                route.launched.clear()
                check(mesh, route.kernels)
                assert bool(route.launched) == route.kernels
                if dist.get_rank() == 0:
                    print(f"passed {backend} {check.__name__}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
