"""The head's launchers under one name. `nlm.fallback.head` has a twin of each."""

from nlm.kernels.head.combine import combine, softmax
from nlm.kernels.head.exponentials import exponentials
from nlm.kernels.head.loss_gradient import loss_gradient
from nlm.kernels.head.scale_rows import scale_rows
from nlm.kernels.head.softmax_gradient import softmax_gradient, upstream_totals
from nlm.kernels.head.targets import target_scores

__all__ = [
    "combine",
    "exponentials",
    "loss_gradient",
    "scale_rows",
    "softmax",
    "softmax_gradient",
    "target_scores",
    "upstream_totals",
]
