"""The pass over the logits that the loss and the log-probabilities share, and the way back."""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, spans
from nlm.functional.head.arguments import launchers
from nlm.functional.head.gradients import block_maker, take_gradients
from nlm.functional.head.plan import Blocks, Needs, Work, forward_rows, sweep_blocks
from nlm.functional.head.tokens import Tokens
from nlm.kernels.head.operands import (
    ROW_ALIGNMENT,
    DLogits,
    Epilogue,
    Head,
    Rows,
    StoredLogits,
    Totals,
    aligned,
)


def scoring_needs(head: Head, kernels: bool, epilogue: Epilogue, ids: int, smooth: bool) -> Needs:
    """For `ids` ids a token, and label smoothing if `smooth`."""
    V, capped = head.weight.shape[0], head.softcap is not None
    # The fallback's stored exponentials are one tile, and so are its temporaries for them.
    whole = 0 if kernels or epilogue.store_logits else capped + epilogue.statistics
    return Needs(
        per_token=40 + 24 * ids,
        partials=2 + 3 * epilogue.statistics + smooth + 2 * epilogue.store_logits,
        tiles=capped
        + epilogue.statistics
        + epilogue.store_logits
        + (head.x.dtype == torch.float16),
        per_row=2 * (V // ROW_ALIGNMENT + 1) if epilogue.store_logits and not kernels else 0,
        spares=whole,
        fixed=2 * V if smooth else 0,
        logs=epilogue.store_logits,
    )


def empty_store(work: Work, rows: int, values: Tensor | None = None) -> list[Tensor]:
    """Room for the exponentials of `rows` tokens, or for their `StoredLogits`. It may reuse
    `values`."""
    width, logs = aligned(work.V), work.needs.logs
    dtype = work.log_dtype if logs else work.block_dtype
    if values is None:
        values = torch.empty((rows, width), dtype=dtype, device=work.device)
    if not logs:
        return [values]
    bases = torch.empty(
        (rows, width // ROW_ALIGNMENT), dtype=acc_dtype(work.dtype), device=work.device
    )
    return [values.view(dtype), bases]


class Scored(NamedTuple):
    """What a pass finds for each token. Epilogue that were not asked for are None."""

    loss: Tensor
    shift: Tensor
    others: Tensor
    total: Tensor
    log_total: Tensor
    own: Tensor  # the target's logit
    weighted: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None

    def logsumexp(self, head: Head) -> Tensor:
        return self.shift * head.logit_scale + self.log_total


def logit(
    head: Head, work: Work, target: Tensor, epilogue: Epilogue, store: list[Tensor]
) -> Scored:
    """One matmul over all the head's tokens and classes, which fills `store` if there is one."""
    run, stored = launchers(work.kernels), store[0] if store else None
    own = run.target_logits(head, target[:, None])[:, 0]
    partials = run.exponentials(head, target, own, stored, epilogue)
    totals: Totals = run.combine(
        head, partials, target, own, None if epilogue.store_logits else stored
    )
    if store and epilogue.store_logits:  # so that backward need not know this matmul's tile
        bases = partials.shifts.repeat_interleave(partials.width // ROW_ALIGNMENT, 1)
        store[1].copy_(bases[:, : store[1].shape[1]])
    weighted = None if partials.weighted is None else partials.weighted.sum(1)
    found = run.statistics(head, partials, target, own) if epilogue.statistics else (None, None)
    return Scored(*totals, own, weighted, *found)


class Ledger:
    """Gathers the results of chunks in the batch's order. A token that none scored has zeros."""

    def __init__(self, work: Work, epilogue: Epilogue) -> None:
        self.work, self.epilogue = work, epilogue
        self._scored: Scored | None = None

    def add(self, rows: Rows, part: Scored) -> None:
        if isinstance(rows, slice) and len(part.loss) == self.work.N:
            self._scored = part
            return
        for into, values in zip(self.scored, part, strict=True):
            if into is not None and values is not None:
                into[rows] = values

    @property
    def scored(self) -> Scored:
        if self._scored is None:
            N, device, epilogue = self.work.N, self.work.device, self.epilogue
            *common, weighted, entropy = torch.zeros(
                8, N, dtype=acc_dtype(self.work.dtype), device=device
            )
            argmax = (
                torch.zeros(N, dtype=torch.int64, device=device) if epilogue.statistics else None
            )
            weighed = None if epilogue.smoothing_weight is None else weighted
            self._scored = Scored._make(
                [*common, weighed, None if argmax is None else entropy, argmax]
            )
        return self._scored


def score_all(
    head: Head, work: Work, tokens: Tokens, target: Tensor, epilogue: Epilogue, store: list[Tensor]
) -> Scored:
    """Score `tokens` of the batch: all at once into a `store`, or else a chunk at a time."""
    ledger, work = Ledger(work, epilogue), tokens.narrow(work)
    for span in spans(work.N if work.V else 0, max(work.N, 1) if store else forward_rows(work)):
        rows, part = tokens.at(span), [values[span] for values in store]
        ledger.add(rows, logit(head.tokens(rows), work, target[rows], epilogue, part))
    for values in store:  # a traced op's has room for every token, and opcheck compares it all
        values[work.N if work.V else 0 :].zero_()
    return ledger.scored


def slope_at(head: Head, logits: Tensor) -> Tensor | float:
    """d logit / d matmul."""
    return 1 / head.temperature if head.softcap is None else (1 - logits**2) / head.temperature


def pull_block(
    part: Head, work: Work, dlogits: DLogits, logs: StoredLogits | None, out: Tensor
) -> Tensor:
    """Fill `out` with a block of G, and return its r. That only keeps dead tokens' NaNs out.

    The pull's scale goes into the block, where float16 has the range for it.
    """
    run = launchers(work.kernels)
    if logs is None:
        run.dlogits_recompute(part, dlogits, out)
    else:
        run.dlogits_from_stored(part, logs, dlogits, out)
    run.scatter_ids(part, dlogits.ids, dlogits.values, out)
    return dlogits.active


def pull_back(
    head: Head, work: Work, tokens: Tokens, dlogits: DLogits, store: list[Tensor], inplace: bool
) -> list[Tensor]:
    """The wanted gradients, from stored logs if there are any. A `inplace` store is overwritten."""
    work, logs = tokens.narrow(work), StoredLogits(*store) if store else None
    if logs is None:
        blocks = sweep_blocks(work)
    else:
        whole = inplace or work.kept_bytes() + logs.values.nbytes <= work.limit()
        blocks = Blocks(work.N, work.V if whole else work.log_slice())
    block = None if logs is not None and inplace else block_maker(work, blocks)

    def source(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
        rows, part = tokens.at(span), head.vocab_slice(columns)
        out = store[0][span].view(work.block_dtype) if block is None else block(span, columns)
        if logs is None:
            return out, pull_block(part.tokens(rows), work, dlogits.tokens(rows), None, out)
        return out, pull_block(part, work, dlogits.tokens(rows), logs.part(span, columns), out)

    return take_gradients(head, work, blocks, source, tokens)
