"""The cross-entropy loss, as the driver sees it."""

import functools

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.backends import kernels_can_assert
from nlm.functional.head.gradients import empty_store
from nlm.functional.head.head_op import BlockGradient
from nlm.functional.head.loss_terms import Factors, LossTerms, Reduction
from nlm.functional.head.memory import Needs
from nlm.functional.head.options import Options
from nlm.functional.head.target_op import TargetOp, TokenStats
from nlm.functional.head.tokens import check_range
from nlm.kernels.head.operands import DLogits, Epilogue, Rows, StoredLogits

ALL = slice(None)


class CrossEntropy(TargetOp, name="cross_entropy"):
    @classmethod
    def count_results(cls, options: Options) -> int:
        return 1 + 2 * options.return_stats + 2 * options.return_rows + options.return_logsumexp

    def needs(self) -> Needs:
        options, smoothing = self.options, self.options.label_smoothing > 0
        if options.kernels:
            self.head = self.head._replace(route=self.launch.loss_route(self.head))
        # Smoothing is no scaling of a row's exponentials, and float16 has too little range for any.
        store_logits = smoothing or self.head.x.dtype == torch.float16 or self.rounds_tiles
        self.epilogue = Epilogue(store_logits, options.return_stats or options.return_rows)
        return self.needs_for(1, smoothing)

    def prepare(self) -> Tensor:
        inputs, options, V = self.inputs, self.options, self.work.V
        assert inputs.ids is not None
        if not (options.kernels and kernels_can_assert(inputs.ids)):
            check_range("target", inputs.ids, options.ignore_index, V)
        self.targets = self.launch.read_targets(
            inputs.ids, inputs.token_weight, options.ignore_index, V, acc_dtype(inputs.x.dtype)
        )
        self.labels, self.counted = self.targets.labels, self.targets.counted
        self.is_plain = inputs.class_weight is None and not (
            options.label_smoothing or options.z_loss
        )
        self.terms = LossTerms(self.head, self.targets, inputs.class_weight, options)
        self.epilogue = self.epilogue._replace(smoothing_weight=self.terms.smoothing_weight)
        return self.counted

    @functools.cached_property
    def _plain_loss_and_factors(self) -> tuple[Tensor, Tensor]:
        """What `terms` would give, in one launch."""
        stats, reduction = self.stats, self.options.reduction
        scale = 1 / self.head.temperature
        return self.launch.reduce_loss(stats.loss, stats.total, self.targets, reduction, scale)

    def results(self) -> list[Tensor]:
        stats = self.stats
        results = [self._plain_loss_and_factors[0] if self.is_plain else self.terms.loss(stats)]
        if self.options.return_logsumexp:
            return [*results, stats.logsumexp(self.head).where(self.counted, 0)]
        if stats.entropy is None or stats.argmax is None:
            return results
        if self.options.return_stats:
            reduce = Reduction.of(self.counted.to(stats.entropy.dtype), self.options.reduction)
            results += [reduce(stats.entropy), reduce(stats.argmax == self.labels)]
        if self.options.return_rows:
            argmax = stats.argmax.clamp(0, max(self.work.V - 1, 0))
            results += [row.where(self.counted, 0) for row in (stats.logsumexp(self.head), argmax)]
        return results

    def empty_results(self) -> list[Tensor]:
        options, N = self.options, self.work.N
        shape = (N,) if options.reduction == "none" else ()
        reduced = [self.empty(*shape) for _ in range(1 + 2 * options.return_stats)]
        reduced += [self.empty(N)] * options.return_logsumexp
        return reduced + [self.empty(N), self.empty(N, dtype=torch.int64)] * options.return_rows

    def _write_targets(self, labels: Tensor, factors: Factors, exponentials: Tensor) -> None:
        """z-loss changes the target's entry of the exponentials, which `combine` wrote without."""
        if factors.at_target is not None and self.work.V:
            entry = torch.where(factors.scale == 0, 0, factors.at_target / factors.scale)
            self.launch.scatter_ids(self.head, labels[:, None], entry[:, None], exponentials)

    def row_factors(self, rows: Rows, exponentials: Tensor) -> Tensor:
        if self.is_plain:
            return self._plain_loss_and_factors[1]
        factors = self.terms.factors(ALL, self.stats, always_at_target=False)
        if factors.at_target is not None:
            own = Factors(factors.scale[rows], None, factors.at_target[rows])
            self._write_targets(self.labels[rows], own, exponentials)
        return factors.scale

    def _state_of(self, rows: Rows, stats: TokenStats) -> list[Tensor]:
        scale, smoothing, at_target = self.terms.factors(rows, stats, always_at_target=True)
        assert at_target is not None
        smoothing = torch.zeros_like(scale) if smoothing is None else smoothing
        numbers = torch.stack([stats.shift, stats.others, scale, smoothing, at_target])
        classes = self.terms.smoothing_weight
        return [numbers, self.labels[rows], self.empty(0) if classes is None else classes.clone()]

    def state(self) -> list[Tensor]:
        return self._state_of(ALL, self.stats)

    def empty_state(self) -> list[Tensor]:
        N, classes = self.work.N, self.work.V if self.options.label_smoothing else 0
        return [self.empty(5, N), self.empty(N, dtype=torch.int64), self.empty(classes)]

    def dlogits(self, state: list[Tensor], upstream: list[Tensor]) -> BlockGradient:
        (numbers, labels, classes), [d_loss] = state, upstream
        (shift, others), factors = numbers[:2], numbers[2:]
        active, smooths = (labels >= 0) & (d_loss != 0), self.options.label_smoothing > 0
        scale, smoothing, at_target = torch.where(active, factors * d_loss, 0)
        dlogits = DLogits(
            active=active.to(scale.dtype), shift=shift, max_exp=others, scale=scale,
            entropy_scale=None, smoothing=smoothing if smooths else None, ids=labels[:, None],
            values=at_target[:, None], smoothing_weight=classes if smooths else None,
        )  # fmt: skip
        return self.block_gradient(dlogits)

    def forward_and_dlogits(self, rows: Rows, out: Tensor) -> Tensor:
        store = empty_store(self.work, len(out), out)
        stats = self.chunk_stats(rows, store)
        if self.epilogue.store_logits:
            fill = self.dlogits(self._state_of(rows, stats), [stats.loss.new_ones(())])
            return fill(ALL, slice(0, self.work.V), StoredLogits(*store), out)
        factors = self.terms.factors(rows, stats, always_at_target=False)
        self._write_targets(self.labels[rows], factors, out)
        return factors.scale
