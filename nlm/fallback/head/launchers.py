"""The fallbacks under one name, like `nlm.kernels.head.launchers`."""

from nlm.fallback.head.decoding import lse_forward, rejection_sample, topk
from nlm.fallback.head.divergence import divergence_gradient, divergences
from nlm.fallback.head.dlogits import dlogits_from_stored, dlogits_recompute
from nlm.fallback.head.exponentials import combine, exponentials, statistics
from nlm.fallback.head.logits import scale_rows, scatter_ids, target_logits
from nlm.fallback.head.per_token import read_targets, reduce_loss, times_upstream
from nlm.fallback.head.sampled_columns import gather_columns, marginals
from nlm.fallback.head.softmax import softmax, softmax_gradient, upstream_totals

__all__ = [
    "combine",
    "divergence_gradient",
    "divergences",
    "dlogits_from_stored",
    "dlogits_recompute",
    "exponentials",
    "gather_columns",
    "lse_forward",
    "marginals",
    "read_targets",
    "reduce_loss",
    "rejection_sample",
    "scale_rows",
    "scatter_ids",
    "softmax",
    "softmax_gradient",
    "statistics",
    "target_logits",
    "times_upstream",
    "topk",
    "upstream_totals",
]
