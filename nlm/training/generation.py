"""Continuing a prompt."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nlm import functional as F
from nlm.models.composition import State
from nlm.text.vocabulary import END_ID, SUBWORDS, UNKNOWN_ID, Vocabulary
from nlm.training.evaluation import CHUNK, Model, prepare

LONGEST_WAIT = 32  # tokens, for bytes that may never become a character


@torch.no_grad()
def _after(model: Model, ids: list[int], state: State) -> tuple[tuple[Tensor, ...], State]:
    for chunk in torch.tensor(ids, device=prepare(model)).split(CHUNK):
        head, state = model.next_token(chunk, state)
    return tuple(part.detach() for part in head), state


def likeliest(model: Model, prompt: list[int], k: int) -> list[tuple[int, float]]:
    """The k likeliest next tokens, and their probabilities."""
    (x, weight, bias), _ = _after(model, [END_ID, *prompt], [])
    top = F.linear_topk(x, weight, min(k, len(weight)), linear_bias=bias)
    return list(zip(top.indices.tolist(), top.logprobs.exp().tolist(), strict=True))


def sample(model: Model, prompt: list[int], length: int, **options: Any) -> Iterator[int]:
    """UNKNOWN is drawn only where nothing else can follow. The options are `linear_sample`'s."""
    ids, state = [END_ID, *prompt], list[Tensor]()
    for _ in range(length):
        (x, weight, bias), state = _after(model, ids, state)
        bias = bias.clone()
        bias[UNKNOWN_ID] = -math.inf
        drawn = int(F.linear_sample(x, weight, linear_bias=bias, **options).tokens)
        ids = [UNKNOWN_ID if drawn < 0 else drawn]
        yield ids[0]


def streamed(vocabulary: Vocabulary, prompt: list[int], ids: Iterator[int]) -> Iterator[str]:
    """The text that each token adds. Part of a character waits for its rest.

    How a token is spelt depends only on the last that was shown, so only that is decoded again.
    """
    shown, waiting = prompt, []
    for id in ids:
        waiting.append(id)
        text = vocabulary.decode(shown + waiting)
        partial = vocabulary.unit == SUBWORDS and text.endswith("\ufffd")
        if not partial or len(waiting) == LONGEST_WAIT:
            yield text[len(vocabulary.decode(shown)) :]
            shown, waiting = waiting, []
