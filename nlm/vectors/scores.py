"""Scores on analogies, on word pairs that people rated, and on synonym questions."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nlm.system.files import replacing
from nlm.vectors.score_files import Pair, Question
from nlm.vectors.space import Space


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


def similarity_score(space: Space, pairs: list[Pair]) -> dict[str, Any]:
    """Spearman's correlation of cosines with the ratings, for the pairs whose words are known."""
    covered = [pair for pair in pairs if None not in map(space.find, (pair.first, pair.second))]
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


def synonym_score(space: Space, questions: list[Question]) -> dict[str, Any]:
    """The share whose answer is strictly the closest choice, of those whose words are all known."""
    right = []
    for question in questions:
        ids = [space.find(word) for word in (question.word, question.answer, *question.others)]
        if None not in ids:
            word, *choices = space.units[torch.tensor(ids)]
            answer, *others = (float(choice @ word) for choice in choices)
            right.append(answer > max(others))
    accuracy = sum(right) / len(right) if right else None
    return {"accuracy": accuracy, "covered": len(right), "total": len(questions)}


def plot_sweep(path: Path, dimensions: list[int], curves: dict[str, list[float | None]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, values in curves.items():
        points = sorted(dict(zip(dimensions, values, strict=True)).items())
        axes.plot(*zip(*points, strict=True), "o-", label=label)
    axes.set(xlabel="dimension", ylabel="score")
    axes.legend()
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
