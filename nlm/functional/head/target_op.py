"""The pass that the loss and the log-probabilities share: a log-sum-exp, shifted by a target."""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.functional.head.head_op import BlockGradient, HeadOp
from nlm.functional.head.memory import Needs, is_gpu
from nlm.kernels.head import operands
from nlm.kernels.head.operands import ROW_ALIGNMENT, DLogits, Epilogue, Head, Rows, StoredLogits


class TokenStats(NamedTuple):
    """What the pass finds for each token. The last three are None unless the epilogue asks."""

    loss: Tensor  # this and the next four are those of `Totals`
    shift: Tensor
    others: Tensor
    total: Tensor
    log_total: Tensor
    target_logit: Tensor
    weighted_logits: Tensor | None = None
    entropy: Tensor | None = None
    argmax: Tensor | None = None

    def logsumexp(self, head: Head) -> Tensor:
        return self.shift * head.logit_scale + self.log_total


class TargetOp(HeadOp):
    epilogue: Epilogue
    labels: Tensor  # (N,), each token's target, or -1. `prepare` sets it.
    _stats: TokenStats | None = None

    @property
    def rounds_tiles(self) -> bool:
        """On a GPU the fallback makes float32 tiles, and rounds them into a 16-bit block."""
        x = self.head.x
        return x.itemsize == 2 and is_gpu(x.device) and not self.options.kernels

    def needs_for(self, ids: int, smoothing: bool) -> Needs:
        """With that many ids for each token."""
        V, capped = self.head.weight.shape[0], self.head.softcap is not None
        logits, statistics, _ = self.epilogue
        kernels = self.options.kernels
        return Needs(
            per_token=40 + 24 * ids,
            partials=2 + 3 * statistics + smoothing + 2 * logits,
            tiles=capped + statistics + logits + self.rounds_tiles,
            per_row=2 * (V // ROW_ALIGNMENT + 1) if logits and not kernels else 0,
            # The fallback's stored exponentials are one tile, and so are its temporaries for them.
            spares=0 if kernels or logits else capped + statistics,
            fixed=2 * V if smoothing else 0,
            cublas_classes=operands.CUBLAS_CLASSES if self.head.route == operands.CUBLAS else 0,
            stores_logits=logits,
        )

    def forward(self, rows: Rows, store: list[Tensor]) -> None:
        self.chunk_stats(rows, store)

    def chunk_stats(self, rows: Rows, store: list[Tensor]) -> TokenStats:
        """One matmul over these tokens and every class."""
        head, target, epilogue = self.head.tokens(rows), self.labels[rows], self.epilogue
        stored = store[0] if store else None
        target_logit = self.launch.target_logits(head, target[:, None])[:, 0]
        partials = self.launch.exponentials(head, target, target_logit, stored, epilogue)
        exponentials = None if epilogue.store_logits else stored
        totals = self.launch.combine(head, partials, target, target_logit, exponentials)
        if store and epilogue.store_logits:  # so that backward need not know this matmul's tile
            shifts = partials.shifts.repeat_interleave(partials.width // ROW_ALIGNMENT, 1)
            bases = StoredLogits(*store).bases
            bases.copy_(shifts[:, : bases.shape[1]])
        more = [None if partials.weighted is None else partials.weighted.sum(1), None, None]
        if epilogue.statistics:
            more[1:] = self.launch.statistics(head, partials, target, target_logit)
        chunk = TokenStats._make([*totals, target_logit, *more])

        if isinstance(rows, slice) and len(target) == self.work.N:
            self._stats = chunk
        else:
            for whole, part in zip(self.stats, chunk, strict=True):
                if whole is not None and part is not None:
                    whole[rows] = part
        return chunk

    @property
    def stats(self) -> TokenStats:
        """Of the whole batch. A token that was left out has zeros."""
        if self._stats is None:
            N, statistics = self.work.N, self.epilogue.statistics
            *totals, weighted, entropy = self.empty(8, N).zero_()
            more = [None if self.epilogue.smoothing_weight is None else weighted, None, None]
            if statistics:
                more[1:] = entropy, self.empty(N, dtype=torch.int64).zero_()
            self._stats = TokenStats._make([*totals, *more])
        return self._stats

    def block_gradient(self, dlogits: DLogits) -> BlockGradient:
        """The scale goes into G, where float16 has the range for it. r only keeps NaNs out."""

        def fill(rows: Rows, columns: slice, stored: StoredLogits | None, out: Tensor) -> Tensor:
            head, own = self.head.vocab_slice(columns), dlogits.tokens(rows)
            if stored is None:
                self.launch.dlogits_recompute(head.tokens(rows), own, out)
            else:
                self.launch.dlogits_from_stored(head, stored, own, out)
            self.launch.scatter_ids(head, own.ids, own.values, out)
            return own.active

        return fill


def slope_at(head: Head, logits: Tensor) -> Tensor | float:
    """The derivative of a scaled logit with respect to its x · w + b."""
    return 1 / head.temperature if head.softcap is None else (1 - logits**2) / head.temperature
