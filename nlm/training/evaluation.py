"""Scoring every token of a text once."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nlm.models.composition import State
from nlm.models.language import LanguageModel
from nlm.models.ngram import NGramModel
from nlm.text.corpus import counts_of
from nlm.text.vocabulary import END_ID
from nlm.training.batches import IGNORED, spans_at
from nlm.training.recipe import Recipe

Model = LanguageModel | NGramModel

CHUNK = 512  # tokens at a time
ADAPT_LENGTH, ADAPT_CLIP = 20, 0.25
LARGEST_LOSS = 700.0  # whose exponential is a float


def prepare(model: Model) -> torch.device:
    """Switch dropout off, and give the device that the model reads ids from."""
    if isinstance(model, NGramModel):
        return torch.device("cpu")
    return model.eval().head.weight.device


def token_losses(model: Model, recipe: Recipe, ids: Tensor, rate: float = 0.0) -> Iterator[Tensor]:
    """-log p of each token, in order and a chunk at a time.

    The text is one stream, unless the model was trained on windows that start afresh. With a
    `rate`, the model takes a step on each chunk after it has scored it.
    """
    device, neural = prepare(model), isinstance(model, LanguageModel)
    rows, length = 1, ADAPT_LENGTH if rate else CHUNK if neural else 2**16
    if neural and not recipe.carry:
        rows, length = 1 if rate else max(CHUNK // recipe.length, 1), recipe.length
    state: State = []
    for first in range(0, len(ids), rows * length):
        starts = torch.arange(first, min(first + rows * length, len(ids)), length)
        inputs, targets = spans_at(ids, starts, min(length, len(ids) - first))
        with torch.set_grad_enabled(rate > 0):
            losses, after = model.losses(inputs.to(device), targets.to(device), state)
            if rate and isinstance(model, LanguageModel):
                _learn(model, losses.mean(), rate)
        state = after if recipe.carry or not neural else []
        yield losses.detach().cpu()[targets != IGNORED]


def _learn(model: LanguageModel, loss: Tensor, rate: float) -> None:
    """Dynamic evaluation (Mikolov et al., 2010), by clipped SGD."""
    model.zero_grad()
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    size = rate * min(1.0, ADAPT_CLIP / (norm.item() + 1e-12))
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.detach().sub_(parameter.grad * size)


def mean_loss(model: Model, recipe: Recipe, ids: Tensor) -> float:
    return sum(part.double().sum().item() for part in token_losses(model, recipe, ids)) / len(ids)


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < LARGEST_LOSS else math.inf


def count_impossible(model: Model, recipe: Recipe, ids: Tensor) -> int:
    """Tokens of probability 0, which only an n-gram model without smoothing has."""
    return sum(int(part.isinf().sum()) for part in token_losses(model, recipe, ids))


def sentences(ids: Tensor) -> list[Tensor]:
    """Each line, with its end."""
    ends = [0, *((ids == END_ID).nonzero()[:, 0] + 1).tolist()]
    return [ids[start:end] for start, end in itertools.pairwise(ends)]


def unigram_log_probabilities(ids: Tensor, V: int) -> Tensor:
    """From counts, with one added to each."""
    counts = torch.from_numpy(counts_of(ids.numpy(), V)) + 1
    return (counts / counts.sum()).log()
