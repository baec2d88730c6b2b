"""The Triton `Backend` of the head."""

from nlm.kernels.head.combine import combine, softmax, statistics
from nlm.kernels.head.divergence import divergence_gradient, divergences
from nlm.kernels.head.dlogits import dlogits_from_stored, dlogits_recompute, scatter_ids
from nlm.kernels.head.exponentials import exponentials
from nlm.kernels.head.lse import lse_forward
from nlm.kernels.head.rejection_sampling import rejection_sample
from nlm.kernels.head.row_factors import reduce_loss, scale_by_grad_output, scale_rows
from nlm.kernels.head.sampled_columns import gather_columns, marginals
from nlm.kernels.head.softmax_gradient import softmax_gradient, upstream_totals
from nlm.kernels.head.targets import read_targets, target_logits
from nlm.kernels.head.topk import topk
