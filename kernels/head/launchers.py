"""The head's launchers under one name. `nlm.fallback.head.launchers` has the same in PyTorch."""

from nlm.kernels.head.combine import combine, softmax
from nlm.kernels.head.divergence import divergence_gradient, divergences
from nlm.kernels.head.dlogits import dlogits_from_stored, dlogits_recompute, scatter_ids
from nlm.kernels.head.exponentials import exponentials
from nlm.kernels.head.lse import lse_forward
from nlm.kernels.head.per_token import read_targets, reduce_loss, times_upstream
from nlm.kernels.head.rejection_sampling import rejection_sample
from nlm.kernels.head.sampled_columns import gather_columns, marginals
from nlm.kernels.head.scale_rows import scale_rows
from nlm.kernels.head.softmax_gradient import softmax_gradient, upstream_totals
from nlm.kernels.head.statistics import statistics
from nlm.kernels.head.targets import target_logits
from nlm.kernels.head.tiling import loss_route as loss_route
from nlm.kernels.head.topk import topk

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
