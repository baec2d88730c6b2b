"""Inputs and targets, as a function of the step alone, so that a run can resume anywhere."""

import torch
from torch import Tensor

from nlm.text.vocabulary import END_ID

IGNORED = -100


def spans_at(ids: Tensor, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """(B, T) targets from each start, with the token before each as its input."""
    places = starts[:, None] + torch.arange(length)
    inputs = ids[(places - 1).clamp(0, len(ids) - 1)].long().masked_fill(places == 0, END_ID)
    targets = ids[places.clamp(max=len(ids) - 1)].long().masked_fill(places >= len(ids), IGNORED)
    return inputs, targets


class Batches:
    """The text is cut into B streams that run side by side, and every id is a target once an epoch.

    Without `carry`, each step takes B windows at random instead.
    """

    def __init__(self, ids: Tensor, batch: int, length: int, carry: bool = True) -> None:
        self.ids, self.carry, self.length = ids, carry, min(length, len(ids))
        self.rows = max(1, min(batch, len(ids) // length))
        self.stream = -(-len(ids) // self.rows)

    def __len__(self) -> int:
        return -(-self.stream // self.length)

    def starts_afresh(self, step: int) -> bool:
        return not self.carry or step % len(self) == 0

    def at(self, step: int, seed: int = 0) -> tuple[Tensor, Tensor]:
        if self.carry:
            offset = step % len(self) * self.length
            starts = torch.arange(self.rows) * self.stream + offset
            return spans_at(self.ids, starts, min(self.length, self.stream - offset))
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(self.ids) - self.length + 1, (self.rows,), generator=generator)
        return spans_at(self.ids, starts, self.length)
