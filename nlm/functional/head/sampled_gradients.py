"""Unbiased dX and dW from a share of the vocabulary.

Q is a block of the logits' gradient with each row's target entry t zeroed. The target's term and db
stay exact. Q's columns are drawn by priority sampling (Duffield, Lund and Thorup, 2007), and
weighted to give P. With m the row sums of Q, and any x̄ and w̄ that do not depend on the draw,

    dX = P (W - w̄) + m w̄ + t W[target]
    dW = Pᵀ (X - x̄) + db x̄ + scatter(t (X - x̄))

so only what is left after a rank-one estimate is sampled.
"""

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, add_rows, gemm, spans
from nlm.functional.head.gradients import multiply
from nlm.functional.head.head_op import HeadOp
from nlm.kernels.head.operands import Marginals, Rows

GOLDEN = 0.6180339887498949  # turns a chunk's random numbers into the next's, evenly apart


def draw(norms: Tensor, uniform: Tensor, K: int) -> tuple[Tensor, Tensor]:
    """K columns, in order, and their weights. A column that matters is always kept, at weight 1."""
    if len(norms) <= K:
        return torch.arange(len(norms), device=norms.device), torch.ones_like(norms)
    # A stable sort, since `topk` may break ties otherwise from run to run.
    priorities, order = (norms / (1 - uniform)).sort(descending=True, stable=True)
    columns = order[:K].sort().values
    return columns, (priorities[K] / norms[columns]).clamp_(min=1)


def _mean(weights: Tensor, matrix: Tensor, budget: int | None) -> Tensor:
    """Of the rows. It is finite whatever they hold, so that a NaN stays in its own row."""
    weights = weights.abs().nan_to_num_(0, 0)
    mean = weights.new_empty(1, matrix.shape[1])
    gemm((weights / weights.sum()).to(matrix.dtype)[None], matrix, mean, budget=budget)
    return mean.nan_to_num_(0, 0, 0)


class SampledSlice:
    """In place of `gradients.ExactSlice`. Each chunk of tokens draws its own columns."""

    def __init__(
        self, op: HeadOp, columns: slice, dw: Tensor | None, db: Tensor | None, once: bool
    ) -> None:
        assert op.inputs.uniform is not None
        self.op, self.first, self.dw, self.db = op, columns.start, dw, db
        problem = op.route.problem
        self.weight, self.uniform = op.head.weight[columns], op.inputs.uniform[columns]
        self.total = dw
        if dw is not None and dw.dtype != acc_dtype(dw.dtype) and not (once and problem.kernels):
            self.total = op.empty(*dw.shape)
        self.K = problem.sampled_columns(len(self.weight))
        self.room = op.empty(min(self.K, problem.sampled_piece), problem.D)  # for rows of W or dW
        self.chunks, self.later_db = 0, op.empty(len(self.weight)).zero_()

    def add(self, g: Tensor, r: Tensor, rows: Rows, dx: Tensor | None, begun: bool) -> Tensor:
        V, r, backend = len(self.weight), r.contiguous(), self.op.backend
        target, counted = self.op.labels[rows] - self.first, r != 0
        own = target.clamp(0, V - 1)
        t = (g.gather(1, own[:, None])[:, 0] * r).where(counted & (own == target), 0)
        q = backend.marginals(g, r, target, V)
        norms = q.column_squares.sqrt_().nan_to_num_(1, 1).clamp_(min=torch.finfo(r.dtype).tiny)
        db = q.column_sums.clone()
        add_rows(db, own, t)
        x = self.op.head.x[rows].where(counted[:, None], 0)
        if self.chunks == 0:
            self._begin(q, norms, x, db, wants_dx=dx is not None)
        else:
            self.later_db += db

        if self.total is not None:
            x = x - self.mean_x
            self._add_targets(own, t[:, None] * x)
            x = x.to(g.dtype)
        if dx is not None:
            exact = torch.addcmul(q.row_sums[:, None] * self.mean_w, t[:, None], self.weight[own])
            dx.add_(exact) if begun else dx.copy_(exact)
            del exact
        columns, weights = draw(norms, (self.uniform + self.chunks * GOLDEN % 1) % 1, self.K)
        for piece in spans(len(columns), len(self.room)):
            ids = columns[piece]
            p = backend.gather_columns(g, r, target, ids, weights[piece])
            room = self.room[: len(ids)]
            if dx is not None:
                multiply(self.op, p, self._centred_weight(ids, room, g.dtype), dx, accumulate=True)
            if self.total is not None:
                multiply(self.op, p.T, x, room, accumulate=False)
                self._add_distinct(ids, room)
        self.chunks += 1
        return counted.to(r.dtype)

    def _begin(self, q: Marginals, norms: Tensor, x: Tensor, db: Tensor, wants_dx: bool) -> None:
        """The first chunk chooses the means, before any column is drawn."""
        self.first_db = db
        if wants_dx:  # of the columns that are not sure to be kept
            cold = norms <= norms.sort(descending=True).values[min(self.K // 2, len(norms) - 1)]
            self.mean_w = _mean(q.column_sums * cold, self.weight, self.op.head.budget)
        if self.total is not None:
            self.mean_x = _mean(q.row_sums, x, self.op.head.budget)
            torch.mul(db[:, None], self.mean_x, out=self.total)

    def _centred_weight(self, ids: Tensor, room: Tensor, dtype: torch.dtype) -> Tensor:
        if self.weight.dtype == room.dtype:
            return torch.index_select(self.weight, 0, ids, out=room).sub_(self.mean_w)
        return self.weight.index_select(0, ids).to(dtype).sub_(self.mean_w)

    def _add_distinct(self, ids: Tensor, values: Tensor) -> None:
        """A 16-bit row is rounded once, and there an id may repeat with the same values."""
        assert self.total is not None
        if self.total.dtype == values.dtype:
            self.total.index_add_(0, ids, values)
        else:
            self.total.index_copy_(0, ids, values.add_(self.total[ids]).to(self.total.dtype))

    def _add_targets(self, own: Tensor, values: Tensor) -> None:
        assert self.total is not None
        if self.total.dtype == values.dtype:
            return add_rows(self.total, own, values)
        slot, sums = torch.searchsorted(own.sort().values, own), torch.zeros_like(values)
        add_rows(sums, slot, values)
        self._add_distinct(own, sums[slot])

    def finish(self) -> None:
        total, self.total = self.total, None
        del self.room
        if total is not None and self.chunks > 1:
            total.addr_(self.later_db, self.mean_x[0])
        if total is not None and self.dw is not None and total is not self.dw:
            self.dw.copy_(total)
        if self.db is not None:
            self.db.copy_(self.first_db + self.later_db)
