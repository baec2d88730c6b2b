"""`cp.async` and TMA, and the groups, mbarriers and fences that wait for them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.emulator.decoding import decodes
from tests.emulator.memory import Transfer, swizzled
from tests.emulator.races import Fault

SHARED = r"shared(?:::cta|::cluster)?"
GROUPED = r"(?P<kind>cp\.async|cp\.async\.bulk|wgmma)"


@decodes(rf"{GROUPED}\.commit_group(?:\.sync\.aligned)?")
def commit_group(operands, kind):
    return lambda cta, active: cta.groups[kind].append([])


@decodes(rf"{GROUPED}\.wait_group(?:\.read|\.sync\.aligned)?")
def wait_group(operands, kind):
    left = int(operands.texts[0], 0)

    def execute(cta, active):
        groups = cta.groups[kind]
        while len(groups) - 1 > left:
            for transfer in groups.pop(0):
                cta.shared.finish(cta, transfer)

    return execute


@decodes(rf"fence\.proxy\.async(?:\.{SHARED})?")
def proxy_fence(operands):
    return lambda cta, active: cta.shared.unfenced.fill(False)


@decodes(r"cp\.async\.c[ag]\.shared\.global")
def copy(operands):
    """A thread whose source has no bytes writes zeros."""
    to, source, size, *source_size = operands.texts
    to, source = operands.address(to, "shared"), operands.address(source, "global")
    available, size = operands.reader(source_size[0] if source_size else size, "u32"), int(size, 0)

    def execute(cta, active):
        warps, sizes = cta.warps[active], available(cta)[active]
        whole, data = sizes == size, np.zeros((len(warps), size), np.uint8)
        assert not sizes[~whole].any(), "a partial copy is not emulated"
        data[whole] = cta.launch.memory.load(cta, source(cta)[active][whole], size, warps[whole])
        cta.groups["cp.async"][-1].append(cta.shared.start_store(cta, to(cta)[active], data, warps))

    return execute


@dataclass
class MBarrier:
    """A phase ends when every arrival and every expected byte has come."""

    count: int
    arrivals: int = 0
    missing_bytes: int = 0
    phase: int = 0
    in_flight: list[Transfer] = field(default_factory=list)  # of this phase
    landed: list[Transfer] = field(default_factory=list)  # of earlier ones, and not waited for

    def advance(self, arrivals: int = 0, missing_bytes: int = 0) -> None:
        self.arrivals += arrivals
        self.missing_bytes += missing_bytes
        if self.arrivals == self.count and self.missing_bytes == 0:
            self.phase, self.arrivals = self.phase + 1, 0
            self.landed, self.in_flight = self.landed + self.in_flight, []


def _mbarrier_at(cta, address: int) -> MBarrier:
    if address not in cta.mbarriers:
        raise Fault("the mbarrier is not initialised")
    return cta.mbarriers[address]


@decodes(rf"mbarrier\.init\.{SHARED}\.b64")
def initialise(operands):
    address, count = operands.address(operands.texts[0], "shared"), int(operands.texts[1], 0)
    return lambda cta, active: cta.mbarriers.update(
        {each: MBarrier(count) for each in address(cta)[active]}
    )


@decodes(rf"mbarrier\.inval\.{SHARED}\.b64")
def invalidate(operands):
    address = operands.address(operands.texts[0], "shared")

    def execute(cta, active):
        for each in set(address(cta)[active]):
            barrier = _mbarrier_at(cta, each)
            if barrier.in_flight or barrier.landed:
                raise Fault("an mbarrier is dropped with a copy in flight")
            del cta.mbarriers[each]

    return execute


@decodes(rf"mbarrier\.arrive\.expect_tx\.{SHARED}\.b64")
def arrive_and_expect(operands):
    _, where, size = operands.texts
    address, size = operands.address(where, "shared"), operands.reader(size, "u32")

    def execute(cta, active):
        for thread in cta.thread[active]:
            _mbarrier_at(cta, address(cta)[thread]).advance(1, int(size(cta)[thread]))

    return execute


@decodes(rf"mbarrier\.try_wait\.parity\.{SHARED}\.b64")
def wait_for_phase(operands):
    """Copies land as they start, so a phase that has not ended by now never will."""
    done, where, parity = operands.texts
    write, address = operands.writer(done), operands.address(where, "shared")
    parity = operands.reader(parity, "u32")

    def execute(cta, active):
        barrier = _mbarrier_at(cta, address(cta)[active][0])
        if barrier.phase % 2 == parity(cta)[active][0]:
            raise Fault("deadlock at an mbarrier")
        while barrier.landed:
            cta.shared.finish(cta, barrier.landed.pop(), np.bitwise_or.reduce(cta.warps[active]))
        write(cta, np.ones(operands.threads, bool), active)

    return execute


class TensorMap(NamedTuple):
    address: int
    shape: tuple[int, int]
    row_bytes: int
    itemsize: int
    block: tuple[int, int]
    swizzle: int


class Box(NamedTuple):
    """A block of a matrix, in pieces of 16 bytes."""

    shared: np.ndarray  # each piece's address
    source: np.ndarray  # and that in global memory
    inside: np.ndarray  # (pieces, 16): the bytes that lie within the matrix
    warps: np.ndarray


def _box_reader(operands, tensor: str, shared: str):
    descriptor, column, row = re.findall(r"[%\w-]+", tensor)
    descriptor, start = operands.reader(descriptor, "u64"), operands.address(shared, "shared")
    column, row = operands.reader(column, "s32"), operands.reader(row, "s32")

    def box(cta, thread: int) -> Box:
        matrix: TensorMap = cta.launch.parameters[descriptor(cta)[thread]]
        (height, width), item = matrix.block, matrix.itemsize
        first_byte = int(column(cta)[thread]) * item
        if (matrix.address | matrix.row_bytes | first_byte) % 16 or start(cta)[thread] % 128:
            raise Fault("misaligned TMA copy")
        rows = (int(row(cta)[thread]) + np.arange(height)).repeat(width * item // 16)
        offsets = np.tile(first_byte + np.arange(0, width * item, 16), height)
        every_byte = offsets[:, None] + np.arange(16)
        inside = (every_byte >= 0) & (every_byte < matrix.shape[1] * item)
        return Box(
            shared=swizzled(start(cta)[thread] + 16 * np.arange(len(rows)), matrix.swizzle),
            source=matrix.address + rows * matrix.row_bytes + offsets,
            inside=inside & ((rows >= 0) & (rows < matrix.shape[0]))[:, None],
            warps=np.full(len(rows), cta.warps[thread]),
        )

    return box


@decodes(rf"cp\.async\.bulk\.tensor\.2d\.{SHARED}\.global\.mbarrier::complete_tx::bytes")
def tma_load(operands):
    """What lies outside the matrix is read as zeros."""
    shared, tensor, barrier = operands.texts
    box_of, address = _box_reader(operands, tensor, shared), operands.address(barrier, "shared")

    def execute(cta, active):
        for thread in cta.thread[active]:
            box, barrier = box_of(cta, thread), _mbarrier_at(cta, address(cta)[thread])
            some, data = box.inside[:, 0], np.zeros(box.inside.shape, np.uint8)
            data[some] = cta.launch.memory.load(cta, box.source[some], 16, box.warps[some])
            transfer = cta.shared.start_store(cta, box.shared, data * box.inside, box.warps)
            barrier.in_flight.append(transfer)
            barrier.advance(missing_bytes=-data.size)

    return execute


@decodes(rf"cp\.async\.bulk\.tensor\.2d\.global\.{SHARED}\.bulk_group")
def tma_store(operands):
    """It writes whole pieces, even one that crosses the end of a row (triton 11583)."""
    box_of = _box_reader(operands, *operands.texts)

    def execute(cta, active):
        for thread in cta.thread[active]:
            box = box_of(cta, thread)
            data, transfer = cta.shared.start_load(cta, box.shared, 16, box.warps)
            cta.groups["cp.async.bulk"][-1].append(transfer)
            some = box.inside[:, 0]
            cta.launch.memory.store(cta, box.source[some], data[some], box.warps[some])

    return execute
