"""Which tokens count, and leaving the others out of the matmuls.

Whatever an op keeps for each token stays in the batch's own order. Only the matmuls, and what
they store, see the shorter list.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm import torch_private
from nlm.functional.checks import check_values
from nlm.functional.head.memory import Work
from nlm.functional.wiring import is_capturing
from nlm.kernels.head.operands import Rows, aligned

# The N * D * V from which an accelerator waits for the count. It is a model, not measured: an
# H100's three matmuls then take about 2 ms, and its queue refills in about a tenth of that.
MIN_WORK_FOR_SYNC = 250 * 10**9


class Tokens(NamedTuple):
    order: Tensor | None  # the rows that enter the matmuls, or None for all

    def at(self, span: slice) -> Rows:
        return span if self.order is None else self.order[span]

    def narrow(self, work: Work) -> Work:
        """The work of these tokens, given that of the batch."""
        if self.order is None:
            return work
        return work._replace(N=len(self.order), dropped=work.N - len(self.order))

    def save(self, work: Work, traced: bool) -> Tensor:
        """The list as a tensor. A traced op pads it to the batch's length with -1."""
        if not traced:
            none = torch.empty(0, dtype=torch.int64, device=work.device)
            return none if self.order is None else self.order
        saved = torch.full((work.N,), -1, device=work.device)
        if self.order is not None:
            saved[: len(self.order)] = self.order
        return saved


EVERY_TOKEN = Tokens(None)


def check_range(name: str, ids: Tensor, ignore_index: int, V: int) -> None:
    ids = ids.long()
    valid = ((ids >= 0) & (ids < V)) | (ids == ignore_index)
    needs = f"needs ids from 0 to {V - 1}, or ignore_index ({ignore_index})"
    check_values(name, ids, valid, needs, IndexError)


def labels_of(name: str, ids: Tensor, ignore_index: int, V: int) -> Tensor:
    """The ids, contiguous and in int64, with -1 for those that are ignored."""
    ids = ids.long()
    check_range(name, ids, ignore_index, V)
    return ids.masked_fill(ids == ignore_index, -1).contiguous()


def may_drop(work: Work, skip: bool) -> bool:
    """Whether ignored tokens are worth counting. It depends on shapes alone."""
    if not skip or work.device.type == "meta":
        return False
    return work.device.type == "cpu" or work.N * work.D * work.V >= MIN_WORK_FOR_SYNC


def select(counted: Tensor, work: Work, skip: bool) -> Tokens:
    """The `counted` tokens. Counting them waits for the device.

    A few others may stay: one so that the list is never empty, and up to seven for cuBLAS.
    """
    if not may_drop(work, skip) or is_capturing(work.device):
        return EVERY_TOKEN
    order = (~counted).to(torch.uint8).argsort(stable=True)
    count = aligned(max(int(counted.sum()), 1), 8 if work.on_gpu else 1)
    return Tokens(order[:count]) if count < work.N else EVERY_TOKEN


def work_to_plan(work: Work, tokens: Tokens, skip: bool, traced: bool) -> Work:
    """The work that chooses the plan. What a traced op saves may not depend on the targets."""
    if traced:
        return work._replace(dropped=0) if may_drop(work, skip) else work
    return tokens.narrow(work)


def restore(saved: Tensor, work: Work, skip: bool) -> Tokens:
    if len(saved) == work.N > 0:  # padded, so it has to be counted again
        if not may_drop(work, skip):
            return EVERY_TOKEN
        if is_capturing(work.device):
            torch_private.assert_async(
                saved[0] < 0, "capture forward too, or pass skip_ignored=False"
            )
            return EVERY_TOKEN
        saved = saved[: int((saved >= 0).sum())]
    return Tokens(saved) if len(saved) else EVERY_TOKEN
