"""The twins under one name, like `nlm.kernels.head.launchers`."""

from nlm.fallback.head.decoding import survey, top_words, truncate
from nlm.fallback.head.divergence import divergence_gradient, divergences
from nlm.fallback.head.exponentials import combine, exponentials, statistics
from nlm.fallback.head.pull import recomputed_gradient, stored_gradient
from nlm.fallback.head.scores import place, scale_rows, target_scores
from nlm.fallback.head.softmax import softmax, softmax_gradient, upstream_totals

__all__ = [
    "combine",
    "divergence_gradient",
    "divergences",
    "exponentials",
    "place",
    "recomputed_gradient",
    "scale_rows",
    "softmax",
    "softmax_gradient",
    "statistics",
    "stored_gradient",
    "survey",
    "target_scores",
    "top_words",
    "truncate",
    "upstream_totals",
]
