"""What a launcher needs to know about the chip that it runs on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

KIB = 1024


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str  # "sm_90", "gfx942"
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_descriptors(self) -> bool:
        """Whether tensor descriptors become bulk copies. Elsewhere their loads do not pipeline."""
        return not self.is_amd and int(self.arch.removeprefix("sm_")) >= 90


TARGETS = {
    chip.arch: chip
    for chip in (
        Chip("A100", "sm_80", 108, 163 * KIB),
        Chip("RTX 3090", "sm_86", 82, 99 * KIB),
        Chip("H100", "sm_90", 132, 227 * KIB),
        Chip("B200", "sm_100", 148, 227 * KIB),
        Chip("RTX 5090", "sm_120", 170, 99 * KIB),
        Chip("MI300X", "gfx942", 304, 64 * KIB),
    )
}

_simulated = [TARGETS["sm_90"]]


@contextmanager
def simulate(chip: Chip) -> Iterator[None]:
    """Treat CPU tensors (the interpreter) and meta tensors (the compiler) as living on `chip`."""
    _simulated.append(chip)
    try:
        yield
    finally:
        _simulated.pop()


def chip_of(device: torch.device) -> Chip:
    return _installed(device.index) if device.type == "cuda" else _simulated[-1]


@functools.cache
def _installed(index: int | None) -> Chip:
    gpu: Any = torch.cuda.get_device_properties(index)  # its fields depend on torch's build
    if torch.version.hip:
        arch, shared_memory = gpu.gcnArchName.split(":")[0], gpu.shared_memory_per_block
    else:
        arch, shared_memory = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return Chip(gpu.name, arch, gpu.multi_processor_count, shared_memory)
