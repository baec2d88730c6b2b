"""The values that pass between the head's launchers. The kernels and the fallback share them."""

from typing import Any, NamedTuple

from torch import Tensor

# A row's exponentials are shifted by its target's logit unless another logit is this far above
# that. Further up, upstream / sum underflows long before the exponentials overflow.
HEADROOM = 30.0

# Stored exponentials and gradients have rows of a multiple of this, so that every row is aligned.
ROW_ALIGNMENT = 64

# exp of this is 0 in every dtype. Clamping a logarithm here keeps 0 * -inf out of p * log(p).
VANISHING = -800.0

# A sampling temperature near 0 would otherwise make the coldness infinite, and 0 times that NaN.
COLDEST = 1e30

Rows = slice | Tensor  # a span of tokens, or their indices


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
    invariant: bool = False  # take the same tile, and so give a token the same bits, at any N
    spare: bool = False  # no budget was set, so the fallback may spend memory on speed

    @property
    def coldness(self) -> float:
        return (self.softcap or 1.0) / self.temperature

    def tokens(self, rows: Rows) -> "Head":
        return self._replace(x=self.x[rows])

    def words(self, columns: slice) -> "Head":
        bias = None if self.bias is None else self.bias[columns]
        offset = self.offset + columns.start
        return self._replace(weight=self.weight[columns], bias=bias, offset=offset)


class Extras(NamedTuple):
    """What a pass over the logits gives beyond the sums of their exponentials."""

    log: bool = False  # store (score - the tile's shift) * coldness, not its exponential
    statistics: bool = False  # the partials of entropy and argmax
    word_weight: Tensor | None = None  # (V,), for the weighted sum of scores that smoothing needs


class Partials(NamedTuple):
    """For each token and each vocabulary tile, Σ E, where E = exp((score - shift) * coldness).

    The target is left out, so that a confident token keeps its small loss and gradient. Only
    `weighted` includes it. Every tensor is (N, tiles).
    """

    shifts: Tensor
    sums: Tensor
    width: int  # words in a tile
    peaks: Tensor | None = None  # the highest score
    places: Tensor | None = None  # the first token id that has it
    moments: Tensor | None = None  # Σ E * (score - peak)
    weighted: Tensor | None = None  # Σ word_weight * score


class Totals(NamedTuple):
    """A token's partials, combined over the whole vocabulary. Each has shape (N,)."""

    loss: Tensor  # -log p(target)
    shift: Tensor
    others: Tensor  # the sum of exponentials without the target
    total: Tensor  # the sum with it
    log_total: Tensor


class Pull(NamedTuple):
    """The gradient of a result with respect to the products, as a few numbers for each token:

        G = slope * (exp(d) * (scale + tilt * d) - floor * word_weight),
        d = (score - shift) * coldness

    At a token's `ids` G is `values` instead, and a token that is not `live` has zeros.
    """

    live: Tensor  # (N,), 1 or 0
    shift: Tensor
    ceiling: Tensor  # no exp(d) is larger
    scale: Tensor
    tilt: Tensor | None
    floor: Tensor | None
    ids: Tensor  # (N, K), negative for none
    values: Tensor  # (N, K); equal ids have equal values
    word_weight: Tensor | None = None  # (V,), given with `floor`

    def tokens(self, rows: Rows) -> "Pull":
        parts: list[Any] = [None if values is None else values[rows] for values in self[:-1]]
        return Pull._make([*parts, self.word_weight])


class Logs(NamedTuple):
    """Stored scores. Close to its tile's maximum, where it matters, a score loses few bits."""

    values: Tensor  # (N, V padded), (score - base) * coldness
    bases: Tensor  # (N, that / ROW_ALIGNMENT)

    def part(self, rows: slice, columns: slice) -> "Logs":
        first, end = columns.start // ROW_ALIGNMENT, aligned(columns.stop) // ROW_ALIGNMENT
        values = self.values[rows, columns.start : aligned(columns.stop)]
        return Logs(values, self.bases[rows, first:end])


class Draws(NamedTuple):
    """The randomness of sampling."""

    uniform: Tensor  # (N, 3), one for each stage. A negative first marks a greedy token.
    temperature: Tensor | None  # (N,), positive. It divides the head's logits further.


class Survey(NamedTuple):
    """Each token's distribution: log p = (score - shift) * coldness - log_total."""

    peaks: Tensor  # (N, strips), the highest score in each strip of words
    width: int  # words in a strip
    coldness: Tensor  # (N,), like all that follow
    shift: Tensor  # the highest score of all
    log_total: Tensor
    tokens: Tensor  # given draws, a sample; -1 where there is no distribution
    logprobs: Tensor  # of that sample

    def logprobs_of(self, scores: Tensor) -> Tensor:
        below = (scores - self.shift[:, None]).mul_(self.coldness[:, None])
        return below.sub_(self.log_total[:, None])


class Side(NamedTuple):
    """A student's or a teacher's block of scores, with the normalisers of the whole vocabulary."""

    scores: Tensor  # (N, V), in rows that may be padded
    coldness: float
    shift: Tensor
    log_total: Tensor


def aligned(size: int, multiple: int = ROW_ALIGNMENT) -> int:
    return (size + multiple - 1) // multiple * multiple
