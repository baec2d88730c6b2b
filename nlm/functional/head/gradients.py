"""dX = diag(r) (G W), dW = Gᵀ (diag(r) X) and db = Gᵀ r, from blocks of G.

Every plan and every head function ends here. They differ only in where a block of G comes from.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, gemm, spans
from nlm.functional.head.arguments import launchers
from nlm.functional.head.plan import FOLD_ALIGNMENT, Blocks, Work
from nlm.functional.head.tokens import EVERY_TOKEN, Tokens
from nlm.functional.wiring import spread
from nlm.kernels.head.operands import Head, Rows, aligned

# Given spans of tokens and of classes, returns G (its rows may be padded) and r.
Source = Callable[[slice, slice], tuple[Tensor, Tensor]]


def empty_gradients(head: Head, wanted: list[bool]) -> list[Tensor]:
    tensors = zip((head.x, head.weight, head.bias), wanted, strict=True)
    return [
        torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        for tensor, want in tensors
        if want and tensor is not None
    ]


def gradients_like(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    """The results of a backward op, whose operands are followed by `arguments.Settings`."""
    return empty_gradients(Head(x, weight, bias, *rest[:2]), rest[3])


def held_bytes(head: Head, wanted: list[bool], traced: bool) -> int:
    """A compiled backward may not scale saved gradients in place, so it holds them twice."""
    tensors = zip((head.x, head.weight, head.bias), wanted, strict=True)
    return sum(t.numel() * t.itemsize for t, want in tensors if traced and want and t is not None)


def scale_gradients(
    units: list[Tensor], upstream: Tensor, kernels: bool, inplace: bool
) -> list[Tensor]:
    """The backward of Plan.CHUNKS, whose forward took the gradients for an upstream of 1."""
    gradients = units
    if not inplace:
        gradients = [torch.empty(u.shape, dtype=u.dtype, device=u.device) for u in units]
    for unit, gradient in zip(units, gradients, strict=True):
        matrix = torch.atleast_2d(unit)
        scale = upstream.expand(len(matrix))
        launchers(kernels).scale_rows(matrix, scale, torch.atleast_2d(gradient))
    return gradients


def block_maker(
    work: Work, blocks: Blocks, dtype: torch.dtype | None = None
) -> Callable[[slice, slice], Tensor]:
    """Hands out one buffer again and again, as a contiguous block with padded rows."""
    size = blocks.rows * aligned(blocks.columns)
    buffer = torch.empty(size, dtype=dtype or work.block_dtype, device=work.device)

    def block(rows: slice, columns: slice) -> Tensor:
        height, width = rows.stop - rows.start, aligned(columns.stop - columns.start)
        return buffer[: height * width].view(height, width)

    return block


def take_gradients(
    head: Head, work: Work, blocks: Blocks, source: Source, tokens: Tokens = EVERY_TOKEN
) -> list[Tensor]:
    """The wanted ones of dX, dW and db. Spans of tokens count among those in `tokens`."""
    gradients = empty_gradients(head, list(work.wanted))
    if work.N == 0 or work.V == 0:
        return [gradient.zero_() for gradient in gradients]
    dx, dw, db = spread(gradients, list(work.wanted))
    if dx is not None and tokens.order is not None:
        dx.zero_()
    chunks, slices = spans(work.N, blocks.rows), spans(work.V, blocks.columns)
    sweep = functools.partial(_sweep, head, work, tokens, source, slices)
    if blocks.together:
        sweep(chunks, dx, dw, db)
    else:
        if dw is not None or db is not None:
            sweep(chunks, None, dw, db)
        for rows in chunks if dx is not None else ():
            sweep([rows], dx, None, None)
    return gradients


def _sweep(
    head: Head,
    work: Work,
    tokens: Tokens,
    source: Source,
    slices: list[slice],
    chunks: list[slice],
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
) -> None:
    """Visit the blocks a slice of classes at a time. Narrow gradients are rounded only once."""
    dx_sums: dict[int, Tensor] = {}
    once = len(chunks) == 1
    pairs = [(dw, db)] if work.folds_bias(not once) else [(dw, None), (None, db)]
    for columns in slices:
        words = [_WordSums(work, _cut(w, columns), _cut(b, columns), once) for w, b in pairs]
        for span in chunks:
            g, r = source(span, columns)
            rows, parts = tokens.at(span), _aligned_parts(g, columns.stop - columns.start)
            for sums in words:
                sums.add(g, parts, head.x, rows, r, accumulate=span is not chunks[0])
            if dx is not None:
                if columns is slices[0]:
                    dx_sums[span.start] = _sum_for(dx[rows])
                for part in parts:
                    begun = columns.start + part.start > 0
                    weight = head.weight[columns][part]
                    gemm(g[:, part], weight, dx_sums[span.start], begun, work.budget is None)
                if columns is slices[-1]:
                    _finish_rows(work, dx_sums.pop(span.start), r, dx, rows)
        for sums in words:
            sums.finish()


def _finish_rows(work: Work, total: Tensor, r: Tensor, dx: Tensor, rows: Rows) -> None:
    out = total if total.dtype == dx.dtype else dx[rows]
    launchers(work.kernels).scale_rows(total, r, out)
    if isinstance(rows, Tensor):  # so `out` is a copy
        dx.index_copy_(0, rows, out)


def _cut(gradient: Tensor | None, columns: slice) -> Tensor | None:
    return None if gradient is None else gradient[columns]


def _sum_for(gradient: Tensor) -> Tensor:
    dtype = acc_dtype(gradient.dtype)
    if gradient.dtype == dtype:
        return gradient
    return torch.empty(gradient.shape, dtype=dtype, device=gradient.device)


def _aligned_parts(g: Tensor, words: int) -> list[slice]:
    """Split off the last few classes of a vocabulary such as 50,257.

    cuBLAS documents its best 16-bit speed only for sizes that are multiples of 8.
    """
    return spans(words, max(words // 8 * 8, 8) if g.itemsize == 2 else words)


class _WordSums:
    """dW and db for one slice of classes, summed over chunks of tokens.

    With 16-bit operands, db is the matmul's result for one more column of diag(r) X, which is r.
    """

    def __init__(self, work: Work, dw: Tensor | None, db: Tensor | None, once: bool) -> None:
        self.work, self.dw, self.db = work, dw, db
        self.features = 0 if dw is None else work.D
        self.folded = work.narrow and db is not None
        self.total = dw
        if self.folded and db is not None:
            shape = (len(db), aligned(self.features + 1, FOLD_ALIGNMENT))
            self.total = torch.empty(shape, dtype=torch.float32, device=work.device)
        elif dw is not None and not once:
            self.total = _sum_for(dw)

    def add(
        self, g: Tensor, parts: list[slice], x: Tensor, rows: Rows, r: Tensor, accumulate: bool
    ) -> None:
        if self.total is not None:
            scaled = torch.empty((len(g), self.total.shape[1]), dtype=g.dtype, device=g.device)
            launchers(self.work.kernels).scale_rows(x[:, : self.features][rows], r, scaled)
            for part in parts:
                gemm(g[:, part].T, scaled, self.total[part], accumulate, self.work.budget is None)
        if self.db is not None and not self.folded:
            self.db.addmv_(g[:, : len(self.db)].T, r.contiguous(), beta=int(accumulate))

    def finish(self) -> None:
        total, self.total = self.total, None  # let go before the next slice's sum is made
        if total is not None and total is not self.dw:
            if self.dw is not None:
                self.dw.copy_(total[:, : self.features])
            if self.db is not None:
                self.db.copy_(total[:, self.features])
