"""How `nlm train` and `nlm eval` report a loss, which is infinite without smoothing."""

import math
from typing import Any

from torch import Tensor

from nlm.training import evaluation
from nlm.training.recipe import Recipe


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def figures(
    loss: float, model: evaluation.Model, recipe: Recipe, texts: list[Tensor]
) -> dict[str, Any]:
    found: dict[str, Any] = {
        "perplexity": finite(evaluation.perplexity(loss)),
        "loss": finite(loss),
    }
    if loss == math.inf:
        found["impossible"] = sum(evaluation.count_impossible(model, recipe, ids) for ids in texts)
    return found | {"tokens": sum(map(len, texts))}


def in_words(report: dict[str, Any], digits: int) -> str:
    if "impossible" in report:
        return f"infinite, since {report['impossible']:,} tokens have probability 0"
    return f"{report['perplexity'] or math.inf:.{digits}f}"
