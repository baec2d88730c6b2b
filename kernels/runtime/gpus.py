"""What a launcher needs to know about the GPU that it runs on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

KIB = 1024


class GPUSpec(NamedTuple):
    name: str
    arch: str  # "sm_90", "gfx942"
    num_sms: int
    shared_memory: int  # the most bytes that one program may use

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_fast_dot(self) -> bool:
        """Whether `tl.dot` uses its tensor cores. Without that, only the loss has kernels."""
        return self.is_amd or int(self.arch.removeprefix("sm_")) >= 80

    @property
    def has_tma(self) -> bool:
        """Whether tensor descriptors become TMA copies. Elsewhere their loads do not pipeline."""
        return not self.is_amd and int(self.arch.removeprefix("sm_")) >= 90


TARGETS = {
    gpu.arch: gpu
    for gpu in (
        GPUSpec("A100", "sm_80", 108, 163 * KIB),
        GPUSpec("RTX 3090", "sm_86", 82, 99 * KIB),
        GPUSpec("H100", "sm_90", 132, 227 * KIB),
        GPUSpec("B200", "sm_100", 148, 227 * KIB),
        GPUSpec("RTX 5090", "sm_120", 170, 99 * KIB),
        GPUSpec("MI300X", "gfx942", 304, 64 * KIB),
        GPUSpec("T4", "sm_75", 40, 64 * KIB),
    )
}

_simulated = [TARGETS["sm_90"]]


@contextmanager
def simulate(gpu: GPUSpec) -> Iterator[None]:
    """Treat CPU tensors (the interpreter) and meta tensors (the compiler) as living on `gpu`."""
    _simulated.append(gpu)
    try:
        yield
    finally:
        _simulated.pop()


def gpu_of(device: torch.device) -> GPUSpec:
    return _installed(device.index) if device.type == "cuda" else _simulated[-1]


@functools.cache
def _installed(index: int | None) -> GPUSpec:
    gpu: Any = torch.cuda.get_device_properties(index)  # its fields depend on torch's build
    if torch.version.hip:
        arch, shared_memory = gpu.gcnArchName.split(":")[0], gpu.shared_memory_per_block
    else:
        arch, shared_memory = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return GPUSpec(gpu.name, arch, gpu.multi_processor_count, shared_memory)
