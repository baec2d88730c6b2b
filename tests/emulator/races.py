"""Which accesses to memory are ordered, and which race.

Time is counted in epochs. A CTA starts a new one at each `bar.sync`, and no two CTAs share one.
Lanes of a warp are taken to run in step, so an access belongs to a set of warps, held as a bit
mask. Memory is tracked in cells, each as large as the kernel's smallest access.
"""

from typing import NamedTuple

import numpy as np


class Fault(AssertionError):
    """The kernel did something that hardware forbids, or leaves undefined."""

    def __init__(self, what: str, earlier: int | None = None) -> None:
        super().__init__(what)
        self.earlier = earlier  # the place of the instruction that it conflicts with


class Access(NamedTuple):
    cells: np.ndarray
    warps: np.ndarray  # for each cell
    epoch: int
    place: int  # of the instruction

    def only(self, chosen: np.ndarray) -> "Access":
        return self._replace(cells=self.cells[chosen], warps=self.warps[chosen])


class LastAccess:
    """For each cell, the last epoch in which it was accessed in one way, and by which warps."""

    def __init__(self, cells: int) -> None:
        self.epoch, self.place = np.zeros(cells, np.int32), np.zeros(cells, np.int32)
        self.warps = np.zeros(cells, np.uint32)

    def record(self, access: Access) -> None:
        cells = access.cells
        self.warps[cells] *= self.epoch[cells] == access.epoch
        np.bitwise_or.at(self.warps, cells, access.warps)
        self.epoch[cells], self.place[cells] = access.epoch, access.place

    def forbid(self, access: Access, conflicts: np.ndarray, what: str) -> None:
        if conflicts.any():
            raise Fault(what, earlier=int(self.place[access.cells[conflicts][0]]))


class History:
    """Races between the warps of one CTA: two accesses, one a write, with no barrier between."""

    def __init__(self, cells: int, space: str) -> None:
        self.reads, self.writes, self.space = LastAccess(cells), LastAccess(cells), space

    def check_read(self, access: Access, kind: str = "read") -> None:
        recent = self.writes.epoch[access.cells] == access.epoch
        if recent.any():
            unseen = access.warps & ~self.writes.warps[access.cells] != 0
            self.writes.forbid(access, recent & unseen, f"{kind}-after-write race in {self.space}")

    def check_write(self, access: Access) -> None:
        self.check_read(access, "write")
        recent = self.reads.epoch[access.cells] == access.epoch
        others = self.reads.warps[access.cells] & ~access.warps != 0
        self.reads.forbid(access, recent & others, f"write-after-read race in {self.space}")


class VectorClock:
    """What one CTA is ordered after: for each CTA, the epochs before `horizon`.

    A release or an acquire is one thread's. It takes a barrier to extend it to the whole CTA: one
    before the release, and one after the acquire.
    """

    def __init__(self, cta: int, ctas: int) -> None:
        self.cta = cta
        self.horizon, self.acquired = np.zeros(ctas, np.int32), np.zeros(ctas, np.int32)

    def pass_barrier(self, epoch: int) -> None:
        self.horizon = np.maximum(self.horizon, self.acquired)
        self.horizon[self.cta] = epoch

    def release(self, published: np.ndarray) -> None:
        np.maximum(published, self.horizon, out=published)

    def acquire(self, published: np.ndarray) -> None:
        np.maximum(self.acquired, published, out=self.acquired)


class GridHistory:
    """Races between CTAs: two accesses, one a write, that no release and acquire order."""

    def __init__(self, history: History, cells: int, ctas: int) -> None:
        self.history = history
        self.writer = np.zeros(cells, np.int32)
        self.read_epoch = np.zeros((ctas, cells), np.int32)

    def check_read(self, access: Access, clock: VectorClock) -> None:
        writes, writer = self.history.writes, self.writer[access.cells]
        unordered = writes.epoch[access.cells] >= np.maximum(clock.horizon[writer], 1)
        writes.forbid(access, unordered & (writer != clock.cta), "race between CTAs")

    def check_write(self, access: Access, clock: VectorClock) -> None:
        self.check_read(access, clock)
        unordered = self.read_epoch[:, access.cells] >= np.maximum(clock.horizon, 1)[:, None]
        unordered[clock.cta] = False
        self.history.reads.forbid(access, unordered.any(0), "race between CTAs")
