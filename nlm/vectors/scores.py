"""Scores on files of analogies, and of word pairs that people rated."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nlm.text.reading import TextError, read_pieces
from nlm.vectors.space import Space

Pairs = list[tuple[str, str, float]]


def _lines(path: Path) -> list[tuple[int, str]]:
    """Numbered, without blank lines, comments and the titles of sections."""
    numbered = enumerate((line.strip() for line, _ in read_pieces(path, verbatim=True)), start=1)
    return [(number, line) for number, line in numbered if line and line[0] not in "#:"]


def read_analogies(path: Path) -> list[list[str]]:
    lines = _lines(path)
    for number, line in lines:
        if len(line.split()) != 4:
            raise TextError(
                f"{path}, line {number}: an analogy is four words, and this is {line!r}"
            )
    return [line.split() for _, line in lines]


def read_pairs(path: Path) -> Pairs:
    """Two words and a rating, between tabs, commas or spaces. The first line may be a header."""
    pairs = []
    for place, (number, line) in enumerate(_lines(path)):
        try:
            a, b, rating = line.split(next((mark for mark in "\t," if mark in line), None))
            if not math.isfinite(float(rating)):
                raise ValueError(rating)
            pairs.append((a.strip(), b.strip(), float(rating)))
        except ValueError as error:
            if place:
                needs = f"it needs two words and a rating, and is {line!r}"
                raise TextError(f"{path}, line {number}: {needs}") from error
    return pairs


def analogy_score(space: Space, questions: list[list[str]]) -> dict[str, Any]:
    """The share that is answered right, of those whose four words are all known."""
    found = ([space.find(word) for word in words] for words in questions)
    covered = torch.tensor([ids for ids in found if None not in ids], dtype=torch.int64).view(-1, 4)
    right = 0
    for part in covered.split(256):
        answers = space.completions(part[:, :3]).argmax(1)
        right += int((space.kin[answers] == space.kin[part[:, 3]]).sum())
    accuracy = right / len(covered) if len(covered) else None
    return {"accuracy": accuracy, "covered": len(covered), "total": len(questions)}


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts - 1) / 2)[group].double()


def similarity_score(space: Space, pairs: Pairs) -> dict[str, Any]:
    """Spearman's correlation of cosines with the ratings, for the pairs whose words are known."""
    covered = [pair for pair in pairs if None not in map(space.find, pair[:2])]
    spearman = math.nan
    if len(covered) > 1:
        first, second, ratings = zip(*covered, strict=True)
        cosines = (space.units[space.ids(list(first))] * space.units[space.ids(list(second))]).sum(
            1
        )
        ranks = torch.stack([_ranks(cosines), _ranks(torch.tensor(ratings))])
        spearman = torch.corrcoef(ranks)[0, 1].item()
    counts = {"covered": len(covered), "total": len(pairs)}
    return {"spearman": None if math.isnan(spearman) else spearman} | counts
