"""The count baseline: interpolated modified Kneser-Ney (Chen and Goodman, 1998), add-δ, or
plain relative frequencies, which give anything unseen after a known context a probability of 0.

Each order is one sorted array. An n-gram's key is V times the place of its first n - 1 tokens in
the order below, plus its last token, so counting is a sort and a lookup is a binary search.
"""

import torch
from torch import Tensor

from nlm.models.architecture import Architecture
from nlm.models.composition import State

SMOOTHINGS = ("kneser-ney", "add-delta", "none")
USUAL_DISCOUNTS = (0.5, 1.0, 1.5)  # where a text is too small to estimate them from
BYTES_TO_COUNT, BYTES_IN_AN_ORDER = 64, 48  # for each token, at the most


def _discounts(counts: Tensor) -> Tensor:
    """What is taken from a count of 0, 1, 2, and 3 or more."""
    n = counts.clamp(max=5).bincount(minlength=6).double()
    k = torch.arange(1, 4)
    found = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
    sound = bool(((found > 0) & (found < k)).all())
    return torch.tensor([0.0, *(found.tolist() if sound else USUAL_DISCOUNTS)], dtype=torch.float64)


def count(a: Architecture, ids: Tensor, V: int) -> dict[str, Tensor]:
    """Each order's keys and counts, for a text that follows an end of line, id 0."""
    text = torch.cat([ids.new_zeros(1), ids]).long()
    places, counts = text, text[1:].bincount(minlength=V)
    tables = {"keys.1": torch.arange(V)}
    for n in range(2, a.order + 1):
        keys, longer, seen = (places[:-1] * V + text[n - 1 :]).unique(True, True, True)
        if a.smoothing == "kneser-ney":  # below the top, a count is of distinct tokens before
            suffixes = torch.empty_like(keys).index_put_((longer,), places[1:])
            counts = suffixes.bincount(minlength=len(counts))
        tables |= {f"counts.{n - 1}": counts, f"keys.{n}": keys}
        places, counts = longer, seen
    return tables | {f"counts.{a.order}": counts}


class NGramModel:
    def __init__(self, a: Architecture, tables: dict[str, Tensor]) -> None:
        self.architecture, self.tables, self.V = a, tables, len(tables["keys.1"])
        # For each order: keys, each n-gram's own share, and what each context leaves to the rest.
        self.orders: list[tuple[Tensor, Tensor, Tensor]] = []
        for n in range(1, a.order + 1):
            keys, counts = tables[f"keys.{n}"], tables[f"counts.{n}"]
            contexts, size = keys // self.V, len(self.orders[-1][0]) if self.orders else 1
            totals = contexts.bincount(counts.double(), size).double()
            if a.smoothing == "kneser-ney":
                taken = _discounts(counts)[counts.clamp(max=3)]
                kept, left = counts - taken, contexts.bincount(taken, size).double()
            else:
                delta = a.delta if a.smoothing == "add-delta" else 0.0
                kept, left = counts.double(), torch.full_like(totals, delta * self.V)
                totals = totals + left
            own = (kept / totals[contexts]).nan_to_num_(0.0)
            self.orders.append((keys, own, (left / totals).nan_to_num_(1.0)))

    def _probabilities(self, history: Tensor, words: Tensor | None) -> Tensor:
        """Of each token of `history` but the first; or of any `words` after the whole of it."""
        following = history[1:] if words is None else words
        interpolates = self.architecture.smoothing == "kneser-ney"
        p = torch.full(following.shape, 1 / self.V, dtype=torch.float64)
        before = torch.zeros(len(history) + 1, dtype=torch.int64)  # each position's context, or -1
        for n, (keys, own, left) in enumerate(self.orders[: len(history) + 1], start=1):
            contexts = before[1:-1] if words is None else before[-1].expand(len(words))
            lower = p if interpolates else 1 / self.V
            found = _find(keys, contexts * self.V + following)
            mixed = _at(own, found, 0.0) + _at(left, contexts, 1.0) * lower
            # A text's first tokens have too short a context for the higher orders.
            reach = torch.arange(1, len(history)) if words is None else torch.tensor(len(history))
            p = mixed.where(reach >= n - 1, p)
            before = torch.cat(
                [before.new_full((1,), -1), _find(keys, before[:-1] * self.V + history)]
            )
        return p

    def losses(self, ids: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        """-log p of each of one stream's (1, T) targets."""
        history = torch.cat([*state, ids[0]])
        p = self._probabilities(torch.cat([history, targets[0, -1:]]), None)
        return -p[None, -ids.shape[1] :].log(), [history[-self.architecture.order :]]

    def next_token(self, ids: Tensor, state: State) -> tuple[tuple[Tensor, Tensor, Tensor], State]:
        """As `LanguageModel`'s: a softmax whose bias says it all."""
        history = torch.cat([*state, ids])[-self.architecture.order :]
        bias = self._probabilities(history, torch.arange(self.V)).log().float()
        return (torch.zeros(1), torch.zeros(self.V, 1), bias), [history]


def _find(keys: Tensor, wanted: Tensor) -> Tensor:
    """Each wanted key's place, or -1."""
    if len(keys) == 0:
        return torch.full_like(wanted, -1)
    places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return places.where(keys[places] == wanted, -1)


def _at(values: Tensor, places: Tensor, absent: float) -> Tensor:
    if len(values) == 0:
        return values.new_full(places.shape, absent)
    return values[places].where(places >= 0, absent)
