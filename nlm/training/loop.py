"""Truncated backpropagation through time, and perplexity."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nlm.models.recurrent import RecurrentModel
from nlm.text.corpus import END_ID

BATCH, WINDOW = 32, 20
LEARNING_RATE = 4e-3
IGNORED = -100


def windows(ids: Tensor, batch: int = BATCH, window: int = WINDOW) -> list[tuple[Tensor, Tensor]]:
    """Inputs and targets, each (T, B), in which every id is a target exactly once.

    The text is cut into B streams that run side by side, so a state carries over from one window
    to the next. Streams are no shorter than a window, and the last is padded with ignored targets.
    """
    batch = max(1, min(batch, len(ids) // window))
    padding = -len(ids) % batch
    inputs = torch.cat([ids.new_full((1,), END_ID), ids[:-1], ids.new_full((padding,), END_ID)])
    targets = torch.cat([ids, ids.new_full((padding,), IGNORED)])
    inputs, targets = (stream.view(batch, -1).T.contiguous() for stream in (inputs, targets))
    return list(zip(inputs.split(window), targets.split(window), strict=True))


def train(
    model: RecurrentModel, batches: list[tuple[Tensor, Tensor]], steps: int
) -> Iterator[Tensor]:
    """Take `steps` steps of AdamW, at a rate that falls to zero, and yield the loss of each."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    state = None
    for step, (inputs, targets) in enumerate(itertools.islice(itertools.cycle(batches), steps)):
        loss, state = model(inputs, targets, state if step % len(batches) else None)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.detach()


@torch.no_grad()
def mean_loss(model: RecurrentModel, ids: Tensor) -> float:
    model.eval()
    sums, state = [], None
    for inputs, targets in windows(ids, batch=8):
        total, state = model(inputs, targets, state, reduction="sum")
        sums.append(total)
    return math.fsum(torch.stack(sums).tolist()) / len(ids)


def unigram_log_probabilities(ids: Tensor, vocab_size: int) -> Tensor:
    """From counts, with one added to each."""
    counts = ids.bincount(minlength=vocab_size) + 1
    return (counts / counts.sum()).log()
