"""The head's launchers under one name. `nlm.fallback.head.launchers` has a twin of each."""

from nlm.kernels.head.combine import combine, softmax
from nlm.kernels.head.divergence import divergence_gradient, divergences
from nlm.kernels.head.exponentials import exponentials
from nlm.kernels.head.pull import place, recomputed_gradient, stored_gradient
from nlm.kernels.head.scale_rows import scale_rows
from nlm.kernels.head.softmax_gradient import softmax_gradient, upstream_totals
from nlm.kernels.head.statistics import statistics
from nlm.kernels.head.survey import survey
from nlm.kernels.head.targets import target_scores
from nlm.kernels.head.top_words import top_words
from nlm.kernels.head.truncate import truncate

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
