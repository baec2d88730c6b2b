"""The PyTorch `Backend` of the head."""

from nlm.fallback.head.decoding import lse_forward, rejection_sample, topk
from nlm.fallback.head.divergence import divergence_gradient, divergences
from nlm.fallback.head.dlogits import dlogits_from_stored, dlogits_recompute
from nlm.fallback.head.exponentials import combine, exponentials, statistics
from nlm.fallback.head.logits import scale_rows, scatter_ids, target_logits
from nlm.fallback.head.per_token import read_targets, reduce_loss, scale_by_grad_output
from nlm.fallback.head.sampled_columns import gather_columns, marginals
from nlm.fallback.head.softmax import softmax, softmax_gradient, upstream_totals
