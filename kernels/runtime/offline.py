"""Compile kernels for a GPU that is not present, and read what the compiler made.

Real launchers are called on meta tensors, so what is inspected is what would run. The process
must not be one that interprets: TRITON_INTERPRET decides, at import, what `triton.jit` builds.
"""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from nlm.kernels.runtime.gpus import GPUSpec, simulate
from nlm.kernels.runtime.launch import INTERPRETED, collectors


@dataclass(frozen=True)
class Compiled:
    name: str
    warps: int
    shared_memory: int
    registers: int  # for each thread
    spilled: int  # bytes of stack for each thread
    assembly: str  # PTX, or AMDGCN
    machine_code: bytes
    products: int  # calls of `tl.dot`
    gpu_ir: str  # TTGIR, after pipelining


class _AbsentDriver:
    """As much of a Triton driver as compilation needs."""

    def __init__(self, gpu: GPUSpec) -> None:
        self.gpu = gpu

    def get_current_target(self) -> Any:
        if self.gpu.is_amd:
            return GPUTarget("hip", self.gpu.arch, 64)
        return GPUTarget("cuda", int(self.gpu.arch.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        # Triton keys its compiled kernels by device, so each GPU needs an identity of its own.
        return self.gpu.arch

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def compiling_for(gpu: GPUSpec) -> Iterator[list[Compiled]]:
    """Compile every kernel launched inside on meta tensors. Yields the list that collects them."""
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled in a process with TRITON_INTERPRET=1")
    compiled: list[Compiled] = []
    collectors.append(lambda kernel: compiled.append(_inspect(kernel)))
    try:
        with (
            simulate(gpu),
            mock.patch.object(triton.runtime.driver, "_active", _AbsentDriver(gpu)),
        ):
            yield compiled
    finally:
        collectors.pop()


@functools.cache
def _inspect(kernel: Any) -> Compiled:
    if "ptx" in kernel.asm:
        assembly, code = kernel.asm["ptx"], kernel.asm["cubin"]
        usage = _dump(code, "-res-usage")
        registers, spilled = _number(r"REG:", usage), _number(r"STACK:", usage)
    else:
        assembly, code = kernel.asm["amdgcn"], kernel.asm["hsaco"]
        registers = _number(r"\.vgpr_count:", assembly)
        spilled = _number(r"\.private_segment_fixed_size:", assembly)
    shared, products = kernel.metadata.shared, kernel.asm["ttir"].count("tt.dot ")
    warps, ir = kernel.metadata.num_warps, kernel.asm["ttgir"]
    return Compiled(kernel.name, warps, shared, registers, spilled, assembly, code, products, ir)


def disassemble(kernel: Compiled) -> str:
    """The SASS of a kernel compiled for an NVIDIA GPU."""
    return _dump(kernel.machine_code, "-sass")


def _dump(cubin: bytes, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, flag, str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _number(label: str, text: str) -> int:
    return int(re.findall(label + r"\s*(\d+)", text)[0])
