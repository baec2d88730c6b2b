"""The values that pass between the head's launchers. The kernels and the fallback share them."""

from typing import NamedTuple

from torch import Tensor

# A row's exponentials are shifted by its target's logit unless another logit is this far above
# that. Further up, upstream / sum underflows long before the exponentials overflow.
HEADROOM = 30.0

# Stored exponentials and gradients have rows of a multiple of this, so that every row is aligned.
ROW_ALIGNMENT = 64


class Head(NamedTuple):
    """logit = score * coldness, where score = x @ weight.T + bias, or tanh(that / softcap).

    Everything below is kept in scores. The coldness multiplies only differences of scores, where
    it costs nothing and cannot turn a rounding of a huge score into an overflow.
    """

    x: Tensor  # (N, D)
    weight: Tensor  # (V, D)
    bias: Tensor | None  # (V,)
    temperature: float
    softcap: float | None
    offset: int = 0  # the token id of the weight's first row

    @property
    def coldness(self) -> float:
        return (self.softcap or 1.0) / self.temperature

    def tokens(self, rows: slice) -> "Head":
        return self._replace(x=self.x[rows])

    def words(self, columns: slice) -> "Head":
        bias = None if self.bias is None else self.bias[columns]
        offset = self.offset + columns.start
        return self._replace(weight=self.weight[columns], bias=bias, offset=offset)


class Partials(NamedTuple):
    """For each token and each vocabulary tile, Σ exp((score - shift) * coldness).

    The target is left out, so that a confident token keeps its small loss and gradient.
    """

    shifts: Tensor  # (N, tiles)
    sums: Tensor  # (N, tiles)
    width: int  # words in a tile


class Totals(NamedTuple):
    """A token's partials, combined over the whole vocabulary. Each has shape (N,)."""

    shift: Tensor
    others: Tensor  # the sum of exponentials without the target
    total: Tensor  # the sum with it

    def tokens(self, rows: slice) -> "Totals":
        return Totals(*(values[rows] for values in self))


def aligned(size: int, multiple: int = ROW_ALIGNMENT) -> int:
    return (size + multiple - 1) // multiple * multiple
