"""The pass that the loss and the log-probabilities share: a log-sum-exp, shifted by a target."""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.functional.head.head_op import BlockGradient, HeadOp
from nlm.functional.head.memory import WorkspaceSizes, is_gpu
from nlm.functional.head.options import Options, Shapes
from nlm.kernels.head.operands import (
    ALL,
    ROW_ALIGNMENT,
    DLogits,
    Epilogue,
    Head,
    Rows,
    StoredLogits,
    select,
)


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


def rounds_tiles(shapes: Shapes, options: Options) -> bool:
    """On a GPU the fallback makes float32 tiles, and rounds them into a 16-bit block."""
    return shapes.dtype.itemsize == 2 and is_gpu(shapes.device) and not options.kernels


def target_workspace(
    shapes: Shapes, options: Options, ids: int, logits: bool, statistics: bool
) -> WorkspaceSizes:
    """With that many ids for each token, and that `Epilogue`."""
    capped, smoothing = options.softcap is not None, options.label_smoothing > 0
    return WorkspaceSizes(
        per_token=40 + 24 * ids,
        partials=2 + 3 * statistics + smoothing + 2 * logits,
        tiles=capped + statistics + logits + rounds_tiles(shapes, options),
        per_row=2 * (shapes.V // ROW_ALIGNMENT + 1) if logits and not options.kernels else 0,
        # The fallback's stored exponentials are one tile, and so are its temporaries for them.
        spares=0 if options.kernels or logits else capped + statistics,
        fixed=2 * shapes.V if smoothing else 0,
        stores_logits=logits,
    )


class TargetOp(HeadOp):
    epilogue: Epilogue
    _stats: TokenStats | None = None

    def forward(self, rows: Rows, store: list[Tensor]) -> TokenStats:
        """One GEMM over these tokens and every class."""
        head, target, epilogue = self.head.tokens(rows), select(self.labels, rows), self.epilogue
        stored = store[0] if store else None
        target_logit = self.backend.target_logits(head, target.unsqueeze(1)).squeeze(1)
        partials = self.backend.exponentials(head, target, target_logit, stored, epilogue)
        exponentials = None if epilogue.store_logits else stored
        totals = self.backend.combine(head, partials, target, target_logit, exponentials)
        if store and epilogue.store_logits:  # so that backward need not know this matmul's tile
            shifts = partials.shifts.repeat_interleave(partials.width // ROW_ALIGNMENT, 1)
            bases = StoredLogits(*store).bases
            bases.copy_(shifts[:, : bases.shape[1]])
        more = [None if partials.weighted is None else partials.weighted.sum(1), None, None]
        if epilogue.statistics:
            more[1:] = self.backend.statistics(head, partials, target, target_logit)
        chunk = TokenStats._make([*totals, target_logit, *more])

        if rows is ALL:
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
            N, statistics = self.N, self.epilogue.statistics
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
                self.backend.dlogits_recompute(head.tokens(rows), own, out)
            else:
                self.backend.dlogits_from_stored(head, stored, own, out)
            self.backend.scatter_ids(head, own.ids, own.values, out)
            return own.active

        return fill


def slope_at(head: Head, logits: Tensor) -> Tensor | float:
    """The derivative of a scaled logit with respect to its x · w + b."""
    return 1 / head.temperature if head.softcap is None else (1 - logits**2) / head.temperature
