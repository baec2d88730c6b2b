"""Shared and global memory. Every access is checked for bounds, alignment and races."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.emulator.races import Access, Fault, GridHistory, History

POISON = 0xFF  # a NaN in every float format


class Memory:
    """Accesses come in rows: for each, an address, the warps that make it, and its bytes."""

    def __init__(self, valid: np.ndarray, cell_size: int, name: str) -> None:
        self.valid, self.cell_size, self.name = valid, cell_size, name
        self.bytes = np.full(-(-len(valid) // 16) * 16, POISON, np.uint8)
        self.cells = len(self.bytes) // cell_size
        self.history = History(self.cells, name)

    def check_addresses(self, addresses: np.ndarray, size: int) -> None:
        if (addresses % size).any():
            raise Fault(f"misaligned address in {self.name}")
        inside = ((addresses >= 0) & (addresses + size <= len(self.valid))).all()
        if not (inside and (self.valid[addresses] & self.valid[addresses + size - 1]).all()):
            raise Fault(f"out of bounds in {self.name}")

    def access(self, cta, addresses: np.ndarray, size: int, warps: np.ndarray) -> Access:
        self.check_addresses(addresses, size)
        count = max(size // self.cell_size, 1)
        cells = (addresses // self.cell_size)[:, None] + np.arange(count)
        return Access(cells.ravel(), warps.repeat(count), cta.epoch, cta.place)

    def load(self, cta, addresses: np.ndarray, size: int, warps: np.ndarray) -> np.ndarray:
        self.note_read(cta, self.access(cta, addresses, size, warps))
        return self.bytes.reshape(-1, size)[addresses // size]

    def store(self, cta, addresses: np.ndarray, data: np.ndarray, warps: np.ndarray) -> None:
        size = data.shape[1]
        access = self.access(cta, addresses, size, warps)
        slots, chosen = self.bytes.reshape(-1, size), addresses // size
        # Triton lets every thread that holds a value store it. Storing what is there is no race.
        changed = (slots[chosen] != data).reshape(-1, min(self.cell_size, size)).any(1)
        slots[chosen] = data
        if (slots[chosen] != data).any():
            raise Fault(f"threads store different values to one address in {self.name}")
        self.note_write(cta, access, access.only(changed))

    def note_read(self, cta, access: Access) -> None:
        self.history.check_read(access)
        self.history.reads.record(access)

    def note_write(self, cta, access: Access, changes: Access) -> None:
        self.history.check_write(changes)
        self.history.writes.record(access)


class GlobalMemory(Memory):
    def __init__(self, valid: np.ndarray, cell_size: int, ctas: int) -> None:
        super().__init__(valid, cell_size, "global memory")
        self.grid = GridHistory(self.history, self.cells, ctas)
        # For each address of an atomic, what has been released through it.
        self.published = defaultdict(lambda: np.zeros(ctas, np.int32))
        self.atomics = 0  # how many have been made

    def note_read(self, cta, access: Access) -> None:
        self.grid.check_read(access, cta.clock)
        super().note_read(cta, access)
        self.grid.read_epoch[cta.clock.cta, access.cells] = access.epoch

    def note_write(self, cta, access: Access, changes: Access) -> None:
        self.grid.check_write(changes, cta.clock)
        super().note_write(cta, access, changes)
        self.grid.writer[access.cells] = cta.clock.cta

    def word(self, address: int, dtype: np.dtype) -> np.ndarray:
        """A view of one value, for atomics, which do not race."""
        self.check_addresses(np.array([address]), dtype.itemsize)
        return self.bytes[address : address + dtype.itemsize].view(dtype)


class Transfer(NamedTuple):
    """An asynchronous read or write of shared memory that nobody has waited for."""

    access: Access
    writes: bool


class SharedMemory(Memory):
    """An asynchronous transfer moves its data at once, and holds its cells until it is waited for.

    TMA and wgmma read through the async proxy, which sees ordinary stores only after a fence.
    """

    def __init__(self, size: int, cell_size: int) -> None:
        super().__init__(np.ones(size, bool), cell_size, "shared memory")
        self.being_read, self.being_written = (np.zeros(self.cells, np.int16) for _ in range(2))
        self.unfenced = np.zeros(self.cells, bool)

    def note_read(self, cta, access: Access) -> None:
        self._check_arrived(access)
        super().note_read(cta, access)

    def note_write(self, cta, access: Access, changes: Access) -> None:
        self._check_arrived(changes)
        busy = self.being_read[changes.cells] > 0
        self.history.reads.forbid(changes, busy, "write under an asynchronous read")
        super().note_write(cta, access, changes)
        self.unfenced[access.cells] = True

    def _check_arrived(self, access: Access) -> None:
        busy = self.being_written[access.cells] > 0
        self.history.writes.forbid(access, busy, "access to a copy in flight")

    def start_load(self, cta, addresses, size, warps) -> tuple[np.ndarray, Transfer]:
        access = self.access(cta, addresses, size, warps)
        self.history.writes.forbid(access, self.unfenced[access.cells], "no proxy fence")
        self.note_read(cta, access)
        self.being_read[access.cells] += 1
        return self.bytes.reshape(-1, size)[addresses // size], Transfer(access, writes=False)

    def start_store(self, cta, addresses, data, warps) -> Transfer:
        self.store(cta, addresses, data, warps)
        access = self.access(cta, addresses, data.shape[1], warps)
        self.unfenced[access.cells] = False
        self.being_written[access.cells] += 1
        return Transfer(access, writes=True)

    def finish(self, cta, transfer: Transfer, waiting: int | None = None) -> None:
        """It ends now, as an access by the `waiting` warps, or else by those that started it."""
        access = transfer.access._replace(epoch=cta.epoch)
        if waiting is not None:
            access = access._replace(warps=np.full_like(access.warps, waiting))
        (self.being_written if transfer.writes else self.being_read)[access.cells] -= 1
        (self.history.writes if transfer.writes else self.history.reads).record(access)


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """Where 16-byte pieces lie in shared memory, under a swizzle of 0, 32, 64 or 128 bytes."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses
