"""One launch: tensors copied into emulated global memory, every CTA run, and the results back."""

import ctypes
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tests.emulator.cta import CTA, Kernel
from tests.emulator.instructions.async_copies import TensorMap
from tests.emulator.memory import GlobalMemory
from tests.emulator.races import Fault

GAP = 8192  # invalid bytes before each tensor, so that a null pointer is invalid too
ALIGNMENT = 256  # a tensor keeps its address modulo this
IDLE_ROUNDS = 200  # of polling, with no atomic by anyone


class Descriptor(NamedTuple):
    """A TMA descriptor of a matrix, with the block and swizzle that the compiler chose."""

    base: torch.Tensor
    block: tuple[int, int]
    swizzle: int  # bytes


@dataclass
class Region:
    """Host memory that one tensor covers, or several that overlap."""

    start: int
    end: int
    address: int = 0  # in the emulated memory

    def on_host(self) -> np.ndarray:
        return np.frombuffer(
            (ctypes.c_char * (self.end - self.start)).from_address(self.start), "u1"
        )

    def emulated(self) -> slice:
        return slice(self.address, self.address + self.end - self.start)


def _end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    # A matrix owns the padding of its last row, as it does that of the others.
    padded = len(tensor) * tensor.stride(0) if tensor.dim() == 2 else 0
    storage = tensor.untyped_storage()
    end = tensor.data_ptr() + tensor.itemsize * max(last + 1, padded)
    return min(end, storage.data_ptr() + storage.nbytes())


def _regions_of(tensors: list[torch.Tensor]) -> list[Region]:
    regions: list[Region] = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        start, end = tensor.data_ptr(), _end_of(tensor)
        if regions and start < regions[-1].end:
            regions[-1].end = max(regions[-1].end, end)
        else:
            free = GAP + (regions[-1].emulated().stop if regions else 0)
            regions.append(Region(start, end, free - free % ALIGNMENT + start % ALIGNMENT))
    return regions


class Launch:
    """`arguments` are the PTX's parameters: tensors, descriptors and numpy scalars."""

    def __init__(self, kernel: Kernel, grid: tuple[int, int, int], arguments: list) -> None:
        assert len(arguments) == len(kernel.entry.parameters)
        self.kernel, self.grid, self.ctas = kernel, grid, math.prod(grid)
        self.epochs = itertools.count(1)
        tensors = [each.base if isinstance(each, Descriptor) else each for each in arguments]
        tensors = [each for each in tensors if isinstance(each, torch.Tensor) and each.numel()]
        self.regions = _regions_of(tensors)
        valid = np.zeros(self.regions[-1].emulated().stop + GAP, bool)
        self.memory = GlobalMemory(valid, min(tensor.itemsize for tensor in tensors), self.ctas)
        for region in self.regions:
            valid[region.emulated()] = True
            self.memory.bytes[region.emulated()] = region.on_host()
        self.parameters = [self._parameter(argument) for argument in arguments]

    def _address_of(self, tensor: torch.Tensor) -> int:
        start = tensor.data_ptr()
        holders = (region for region in self.regions if region.start <= start < region.end)
        return next((region.address + start - region.start for region in holders), 0)

    def _parameter(self, argument) -> bytes | TensorMap:
        if isinstance(argument, Descriptor):
            matrix, block, swizzle = argument
            address, row_bytes = self._address_of(matrix), matrix.stride(0) * matrix.itemsize
            return TensorMap(
                address, tuple(matrix.shape), row_bytes, matrix.itemsize, block, swizzle
            )
        if isinstance(argument, torch.Tensor):
            argument = np.int64(self._address_of(argument))
        return argument.tobytes()

    def run(self, cooperative: bool) -> None:
        """Only a cooperative launch may count on its CTAs running at the same time."""
        numbers = range(self.ctas)
        with np.errstate(all="ignore"):
            for together in [numbers] if cooperative else [[number] for number in numbers]:
                self._take_turns([CTA(self, number).run() for number in together])
        for region in self.regions:
            region.on_host()[:] = self.memory.bytes[region.emulated()]

    def _take_turns(self, running: list) -> None:
        idle = 0
        while running:
            before = self.memory.atomics
            running = [cta for cta in running if next(cta, "finished") is None]
            idle = idle + 1 if self.memory.atomics == before else 0
            if idle > IDLE_ROUNDS:
                raise Fault(f"deadlock: {self.kernel.entry.name} polls for what nobody will write")
