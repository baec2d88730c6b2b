"""The vectorised counts against the textbook's recursion on dictionaries."""

from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from nlm.models import ngram
from nlm.models.architecture import Architecture

V = 40


def text_of(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return ((V - 2) ** torch.rand(length, generator=generator) - 1).long()


def textbook(a, ids):
    """Gives p(word, history), and the discounts of each order."""
    text = (0, *ids.tolist())
    raw = [Counter(text[i : i + n] for i in range(len(text) - n + 1)) for n in range(a.order + 1)]
    raw[1][(0,)] -= 1
    counts, discounts = list(raw), {}
    for n in range(1, a.order + 1):
        if n < a.order and a.smoothing == "kneser-ney":
            counts[n] = Counter(gram[1:] for gram in raw[n + 1])
        t = Counter(counts[n].values())
        found = [
            k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] if t[k] and t[1] else -1
            for k in (1, 2, 3)
        ]
        sound = all(0 < value < k for k, value in enumerate(found, start=1))
        discounts[n] = [0, *(found if sound else ngram.USUAL_DISCOUNTS)]

    def p(word, history):
        history = history[max(len(history) - a.order + 1, 0) :]
        n = len(history) + 1
        seen = {gram[-1]: c for gram, c in counts[n].items() if gram[:-1] == history}
        total, own = sum(seen.values()), seen.get(word, 0)
        if a.smoothing == "add-delta":
            return (own + a.delta) / (total + a.delta * V)
        if a.smoothing == "none":
            return own / total if total else 1 / V
        lower = p(word, history[1:]) if history else 1 / V
        left = sum(discounts[n][min(c, 3)] for c in seen.values())
        return (own - discounts[n][min(own, 3)] + left * lower) / total if total else lower

    return p, discounts


@pytest.mark.parametrize("smoothing", ngram.SMOOTHINGS)
@pytest.mark.parametrize("order, length", [(1, 300), (2, 900), (3, 900), (5, 300), (9, 4)])
def test_probabilities_match_the_textbook_and_sum_to_one(smoothing, order, length):
    a, train = Architecture("ngram", order=order, smoothing=smoothing), text_of(length, 0)
    model, (p, discounts) = ngram.NGramModel(a, ngram.count(a, train, V)), textbook(a, train)
    if (order, smoothing) == (3, "kneser-ney"):
        assert tuple(discounts[3][1:]) != ngram.USUAL_DISCOUNTS
    text = torch.cat([torch.tensor([0]), train[:8], text_of(30, 1), torch.tensor([V - 1, 1])])
    words = tuple(text.tolist())
    wanted = torch.tensor([p(w, words[:t]) for t, w in enumerate(words) if t], dtype=torch.float64)
    for size in (len(text), 3):
        found, state = [], []
        for ids, targets in zip(text[:-1].split(size), text[1:].split(size), strict=True):
            losses, state = model.losses(ids[None], targets[None], state)
            found.append((-losses[0]).exp())
        assert_close(torch.cat(found), wanted)
    for t in (1, 2, 7, 20, len(text) - 1):
        following = model.next_token(text[:t], [])[0][2].exp()
        assert following.sum() == pytest.approx(1, abs=1e-5)
        assert following[text[t]] == pytest.approx(wanted[t - 1].item(), rel=1e-5)
