"""dX = diag(r) (G W), dW = Gᵀ (diag(r) X) and db = Gᵀ r, from blocks of G.

diag(r) G is the gradient of X Wᵀ + b. Every plan ends here, and says only where a block comes from.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nlm.common import onednn
from nlm.common.gemm import acc_dtype, gemm, spans
from nlm.functional.head.head_op import HeadOp
from nlm.functional.head.memory import FOLD_ALIGNMENT, Blocks, Work
from nlm.functional.head.tokens import Tokens
from nlm.functional.wiring import spread
from nlm.kernels.head.operands import ROW_ALIGNMENT, Rows, aligned

# Given a span of the counted tokens and one of classes, it gives G, whose rows may be padded, and
# r.
Source = Callable[[slice, slice], tuple[Tensor, Tensor]]


def empty_gradients(op: HeadOp) -> list[Tensor]:
    operands = zip((op.head.x, op.head.weight, op.head.bias), op.work.wanted, strict=True)
    return [op.empty(*t.shape, dtype=t.dtype) for t, want in operands if want and t is not None]


def empty_store(work: Work, rows: int, values: Tensor | None = None) -> list[Tensor]:
    """Room for the exponentials of `rows` tokens, or their `StoredLogits`. It may reuse
    `values`."""
    width, logits = aligned(work.V), work.needs.stores_logits
    dtype = work.logit_dtype if logits else work.block_dtype
    if values is None:
        values = torch.empty((rows, width), dtype=dtype, device=work.device)
    if not logits:
        return [values]
    shape = (rows, width // ROW_ALIGNMENT)
    return [values.view(dtype), torch.empty(shape, dtype=acc_dtype(dtype), device=work.device)]


def scale_gradients(
    op: HeadOp, units: list[Tensor], upstream: Tensor, inplace: bool
) -> list[Tensor]:
    """From the gradients for an upstream of 1."""
    gradients = units if inplace else empty_gradients(op)
    for unit, gradient in zip(units, gradients, strict=True):
        matrix = torch.atleast_2d(unit)
        op.launch.scale_rows(matrix, upstream.expand(len(matrix)), torch.atleast_2d(gradient))
    return gradients


class Scratch:
    """Hands out one buffer again and again, as a contiguous block with padded rows."""

    def __init__(self, work: Work, dtype: torch.dtype | None = None) -> None:
        self.dtype, self.device = dtype or work.block_dtype, work.device
        self.buffer: Tensor | None = None

    def __call__(self, span: slice, columns: slice) -> Tensor:
        height, width = span.stop - span.start, aligned(columns.stop - columns.start)
        if self.buffer is None:  # the first block is the largest
            self.buffer = torch.empty(height * width, dtype=self.dtype, device=self.device)
        return self.buffer[: height * width].view(height, width)


def take_gradients(
    op: HeadOp, tokens: Tokens, blocks: Blocks, source: Source, slice_of: Callable
) -> list[Tensor]:
    """The wanted ones of dX, dW and db. `slice_of` makes an `ExactSlice`, or its like."""
    gradients, work = empty_gradients(op), tokens.narrow(op.work)
    if work.N == 0 or work.V == 0:
        return [gradient.zero_() for gradient in gradients]
    dx, dw, db = spread(gradients, list(work.wanted))
    if dx is not None and tokens.order is not None:
        dx.zero_()
    slices = spans(work.V, blocks.columns)

    def sweep(chunks: list[slice], dx: Tensor | None, dw: Tensor | None, db: Tensor | None) -> None:
        """Visit the blocks a slice of classes at a time. 16-bit gradients are rounded only once."""
        dx_sums: dict[int, Tensor] = {}
        for columns in slices:
            sums = slice_of(op, columns, _cut(dw, columns), _cut(db, columns), len(chunks) == 1)
            for span in chunks:
                (g, r), rows, begun = source(span, columns), tokens.at(span), columns.start > 0
                if dx is not None and not begun:
                    dx_sums[span.start] = _accumulator_for(dx[rows])
                r = sums.add(g, r, rows, dx_sums.get(span.start), begun)
                if dx is not None and columns is slices[-1]:
                    _finish_rows(op, dx_sums.pop(span.start), r, dx, rows)
            sums.finish()

    chunks = spans(work.N, blocks.rows)
    if blocks.together:
        sweep(chunks, dx, dw, db)
    else:
        if dw is not None or db is not None:
            sweep(chunks, None, dw, db)
        for span in chunks if dx is not None else ():
            sweep([span], dx, None, None)
    return gradients


def multiply(op: HeadOp, a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Unlike a logit, a gradient is as good in bfloat16, where a CPU has that."""
    budget = op.head.budget
    if budget is None and op.work.dtype == torch.bfloat16 and onednn.suits_bfloat16(a, b):
        onednn.bfloat16_gemm(a, b, out, accumulate)
    else:
        gemm(a, b, out, accumulate, budget)


def _finish_rows(op: HeadOp, total: Tensor, r: Tensor, dx: Tensor, rows: Rows) -> None:
    out = total if total.dtype == dx.dtype else dx[rows]
    op.launch.scale_rows(total, r, out)
    if isinstance(rows, Tensor):  # so `out` is a copy
        dx.index_copy_(0, rows, out)


def _cut(gradient: Tensor | None, columns: slice) -> Tensor | None:
    return None if gradient is None else gradient[columns]


def _accumulator_for(gradient: Tensor) -> Tensor:
    dtype = acc_dtype(gradient.dtype)
    if gradient.dtype == dtype:
        return gradient
    return torch.empty(gradient.shape, dtype=dtype, device=gradient.device)


def _aligned_parts(g: Tensor, classes: int) -> list[slice]:
    """Split off the last few classes of a vocabulary such as 50,257.

    cuBLAS documents its best 16-bit speed only for sizes that are multiples of 8.
    """
    return spans(classes, max(classes // 8 * 8, 8) if g.itemsize == 2 else classes)


class ExactSlice:
    """The GEMMs of one slice of classes. `once` says that it gets one chunk of tokens."""

    def __init__(
        self,
        work: Work,
        op: HeadOp,
        columns: slice,
        dw: Tensor | None,
        db: Tensor | None,
        once: bool,
    ) -> None:
        self.op, self.weight, self.accumulates = op, op.head.weight[columns], False
        pairs = [(dw, db)] if work.folds_bias(not once) else [(dw, None), (None, db)]
        self.sums = [_WeightSum(op, *pair, once) for pair in pairs]

    def add(self, g: Tensor, r: Tensor, rows: Rows, dx: Tensor | None, begun: bool) -> Tensor:
        """Add a chunk to dW and db, and this slice to its sum of dX. Gives that sum's factors."""
        parts = _aligned_parts(g, len(self.weight))
        for each in self.sums:
            each.add(g, parts, rows, r, self.accumulates)
        if dx is not None:
            for part in parts:
                multiply(self.op, g[:, part], self.weight[part], dx, begun or part.start > 0)
        self.accumulates = True
        return r

    def finish(self) -> None:
        for each in self.sums:
            each.finish()


class _WeightSum:
    """dW and db for one slice of classes, summed over chunks of tokens.

    With 16-bit operands, db is the matmul's result for one more column of diag(r) X, which is r.
    """

    def __init__(self, op: HeadOp, dw: Tensor | None, db: Tensor | None, once: bool) -> None:
        self.op, self.dw, self.db = op, dw, db
        self.features = 0 if dw is None else op.work.D
        self.folded = op.work.is_16bit and db is not None
        self.total = dw
        if self.folded and db is not None:
            self.total = op.empty(len(db), aligned(self.features + 1, FOLD_ALIGNMENT))
        elif dw is not None and not once:
            self.total = _accumulator_for(dw)

    def add(self, g: Tensor, parts: list[slice], rows: Rows, r: Tensor, accumulate: bool) -> None:
        if self.total is not None:
            head, scaled = self.op.head, self.op.empty(len(g), self.total.shape[1], dtype=g.dtype)
            self.op.launch.scale_rows(head.x[:, : self.features][rows], r, scaled)
            for part in parts:
                multiply(self.op, g[:, part].T, scaled, self.total[part], accumulate)
        if self.db is not None and not self.folded:
            self.db.addmv_(g[:, : len(self.db)].T, r.contiguous(), beta=int(accumulate))

    def finish(self) -> None:
        total, self.total = self.total, None  # let go before the next slice's sum is made
        if total is not None and total is not self.dw:
            if self.dw is not None:
                self.dw.copy_(total[:, : self.features])
            if self.db is not None:
                self.db.copy_(total[:, self.features])
