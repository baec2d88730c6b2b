"""One CTA (a Triton program): its registers and shared memory, and its threads' control flow."""

import re
from collections.abc import Iterator

import numpy as np

from tests.emulator.decoding import EVERY_THREAD, Operands, decoder_for
from tests.emulator.instructions import (  # noqa: F401 (importing registers their decoders)
    arithmetic,
    async_copies,
    loads,
    tensor_cores,
    warp,
)
from tests.emulator.memory import SharedMemory
from tests.emulator.ptx import parse
from tests.emulator.races import Fault, VectorClock

CONTROL = {"bra": "branch", "bra.uni": "branch", "ret": "exit", "bar.sync": "barrier"}


class Kernel:
    """Decoded PTX. Every instruction is decoded, even one that will never be reached."""

    def __init__(self, ptx: str, warps: int, shared_memory: int) -> None:
        self.entry, self.threads, self.shared_memory = parse(ptx), 32 * warps, shared_memory
        self.shared_cell_size = 1 if re.search(r"shared\S*\.[bus]8\s+[\[%{]", ptx) else 2
        self.guards, self.steps = [], []
        for instruction in self.entry.instructions:
            operands = Operands(self.entry, self.threads, instruction.operands)
            self.guards.append(instruction.guard and operands.reader(instruction.guard, "pred"))
            opcode = instruction.opcode
            self.steps.append(CONTROL.get(opcode) or decoder_for(opcode)(operands))


class CTA:
    def __init__(self, launch, number: int) -> None:
        self.launch, self.kernel = launch, launch.kernel
        self.thread = np.arange(self.kernel.threads, dtype=np.uint32)
        self.warps = np.uint32(1) << self.thread // 32  # each thread's, as a mask
        self.registers = {"%tid.x": self.thread, "%laneid": self.thread % 32}
        place = np.unravel_index(number, launch.grid)
        for axis, index, size in zip("xyz", place, launch.grid, strict=True):
            self.registers[f"%ctaid.{axis}"] = np.full_like(self.thread, index)
            self.registers[f"%nctaid.{axis}"] = np.full_like(self.thread, size)
        self.shared = SharedMemory(self.kernel.shared_memory, self.kernel.shared_cell_size)
        self.mbarriers = {}
        # For each kind of asynchronous work, its committed groups and then the open one.
        self.groups = {kind: [[]] for kind in ("cp.async", "cp.async.bulk", "wgmma")}
        self.clock = VectorClock(number, launch.ctas)
        self.epoch = self.place = 0

    def memory(self, space: str):
        return self.launch.memory if space == "global" else self.shared

    def run(self) -> Iterator[None]:
        """Yields wherever another CTA may have to run first."""
        try:
            waiting = {0: np.ones(self.kernel.threads, bool)}
            while waiting:
                self.epoch = next(self.launch.epochs)
                self.clock.pass_barrier(self.epoch)
                waiting = yield from self._run_to_barrier(waiting)
                if len(waiting) > 1:
                    raise Fault("threads wait at different barriers")
        except Fault as fault:
            code = self.kernel.entry.instructions
            earlier = "" if fault.earlier is None else f", after {code[fault.earlier]}"
            where = f"{self.kernel.entry.name}, CTA {self.clock.cta}: {code[self.place]}"
            raise Fault(f"{fault}: {where}{earlier}") from None

    def _run_to_barrier(self, paths: dict[int, np.ndarray]):
        """`paths` has the threads at each place in the code. The earliest runs first, so paths
        that a branch has parted meet again. Gives the paths that stand at a barrier."""
        kernel, waiting = self.kernel, {}

        def send(threads, place, where=paths):
            if threads.any():
                where[place] = where.get(place, False) | threads

        while paths:
            self.place = min(paths)
            threads = paths.pop(self.place)
            unguarded = EVERY_THREAD if threads.all() else threads
            while True:
                step, guard = kernel.steps[self.place], kernel.guards[self.place]
                if isinstance(step, str):
                    taken = threads & guard(self) if guard else threads
                    send(threads & ~taken, self.place + 1)
                    if step == "branch":
                        [label] = kernel.entry.instructions[self.place].operands
                        send(taken, kernel.entry.target(label, self.place))
                    elif step == "barrier":
                        send(taken, self.place + 1, waiting)
                    break
                active = threads & guard(self) if guard else unguarded
                if (not guard or active.any()) and step(self, active):
                    yield
                self.place += 1
                if self.place in paths:
                    send(threads, self.place)
                    break
        return waiting
