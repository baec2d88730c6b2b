"""dX = diag(r) (G W), dW = Gᵀ (diag(r) X) and db = Gᵀ r, from blocks of G.

Every plan and every head function ends here. They differ only in where a block of G comes from.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from nlm.fallback.product import product, spans, wide
from nlm.functional.head.arguments import launchers
from nlm.functional.head.plan import FOLD_ALIGNMENT, Blocks, Work
from nlm.functional.wiring import spread
from nlm.kernels.head.operands import Head, aligned

# Given spans of tokens and of words, returns G (its rows may be padded) and r.
Source = Callable[[slice, slice], tuple[Tensor, Tensor]]


def empty_gradients(head: Head, wanted: list[bool]) -> list[Tensor]:
    tensors = zip((head.x, head.weight, head.bias), wanted, strict=True)
    return [
        torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        for tensor, want in tensors
        if want and tensor is not None
    ]


def block_maker(work: Work, blocks: Blocks) -> Callable[[slice, slice], Tensor]:
    """Hands out one buffer again and again, as a contiguous block with padded rows."""
    size = blocks.rows * aligned(blocks.columns)
    buffer = torch.empty(size, dtype=work.block_dtype, device=work.device)

    def block(rows: slice, columns: slice) -> Tensor:
        height, width = rows.stop - rows.start, aligned(columns.stop - columns.start)
        return buffer[: height * width].view(height, width)

    return block


def take_gradients(head: Head, work: Work, blocks: Blocks, source: Source) -> list[Tensor]:
    """The wanted ones of dX, dW and db."""
    gradients = empty_gradients(head, list(work.wanted))
    if work.N == 0 or work.V == 0:
        return [gradient.zero_() for gradient in gradients]
    dx, dw, db = spread(gradients, list(work.wanted))
    chunks, slices = spans(work.N, blocks.rows), spans(work.V, blocks.columns)
    sweep = functools.partial(_sweep, head, work, source, slices)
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
    source: Source,
    slices: list[slice],
    chunks: list[slice],
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
) -> None:
    """Visit the blocks a slice of words at a time. Narrow gradients are rounded only once."""
    scale_rows = launchers(work.kernels).scale_rows
    dx_sums: dict[int, Tensor] = {}
    for columns in slices:
        words = _WordSums(work, _cut(dw, columns), _cut(db, columns), once=len(chunks) == 1)
        for rows in chunks:
            g, r = source(rows, columns)
            parts = _aligned_parts(g, columns.stop - columns.start)
            words.add(g, parts, head.x[rows], r, accumulate=rows is not chunks[0])
            if dx is not None:
                if columns is slices[0]:
                    dx_sums[rows.start] = _sum_for(dx[rows])
                for part in parts:
                    begun = columns.start + part.start > 0
                    product(g[:, part], head.weight[columns][part], dx_sums[rows.start], begun)
                if columns is slices[-1]:
                    scale_rows(dx_sums.pop(rows.start), r, dx[rows])
        words.finish()


def _cut(gradient: Tensor | None, columns: slice) -> Tensor | None:
    return None if gradient is None else gradient[columns]


def _sum_for(gradient: Tensor) -> Tensor:
    dtype = wide(gradient.dtype)
    if gradient.dtype == dtype:
        return gradient
    return torch.empty(gradient.shape, dtype=dtype, device=gradient.device)


def _aligned_parts(g: Tensor, words: int) -> list[slice]:
    """Split off the last few words of a vocabulary such as 50,257.

    cuBLAS documents its best 16-bit speed only for sizes that are multiples of 8.
    """
    return spans(words, max(words // 8 * 8, 8) if g.itemsize == 2 else words)


class _WordSums:
    """dW and db for one slice of words, summed over chunks of tokens.

    With 16-bit operands the products are so fast that reading G again for db would show, so r
    rides along as one more column of diag(r) X.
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

    def add(self, g: Tensor, parts: list[slice], x: Tensor, r: Tensor, accumulate: bool) -> None:
        if self.total is not None:
            scaled = torch.empty((len(x), self.total.shape[1]), dtype=g.dtype, device=g.device)
            launchers(self.work.kernels).scale_rows(x[:, : self.features], r, scaled)
            for part in parts:
                product(g[:, part].T, scaled, self.total[part], accumulate)
        if self.db is not None and not self.folded:
            self.db.addmv_(g[:, : len(self.db)].T, r.contiguous(), beta=int(accumulate))

    def finish(self) -> None:
        total, self.total = self.total, None  # let go before the next slice's sum is made
        if total is not None and total is not self.dw:
            if self.dw is not None:
                self.dw.copy_(total[:, : self.features])
            if self.db is not None:
                self.db.copy_(total[:, self.features])
