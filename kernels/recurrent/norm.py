"""Layer normalisation of rows that a program holds whole, as a tuple of blocks side by side."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.recurrent.operands import NORM_EPSILON

EPSILON = tl.constexpr(NORM_EPSILON)


class Norm(NamedTuple):
    """How a cell normalises its cell state."""

    gain: Any
    shift: Any
    col_mask: Any  # the columns that exist
    width: Any
    record: Any  # backward: where the gain's gradient goes, with the shift's `width` further on
    present: Any  # the mask of `record`


@triton.jit
def _mean(blocks: tl.tuple, col_mask: tl.tensor, width: tl.tensor) -> tl.tensor:
    total = blocks[0]
    for i in tl.static_range(1, len(blocks)):
        total += blocks[i]
    return tl.sum(tl.where(col_mask, total, 0.0), 1, keep_dims=True) / (len(blocks) * width)


@triton.jit
def standardised(blocks: tl.tuple, col_mask: tl.tensor, width: tl.tensor) -> tuple:
    """The blocks at mean 0 and variance 1, and the factor that took them there."""
    mean = _mean(blocks, col_mask, width)
    centred = [block - mean for block in blocks]
    factor = tl.rsqrt(_mean([block * block for block in centred], col_mask, width) + EPSILON)
    return [block * factor for block in centred], factor


@triton.jit
def standardised_backward(
    g: tl.tuple, blocks: tl.tuple, col_mask: tl.tensor, width: tl.tensor
) -> tuple:
    """The gradient of `blocks`, from that of their standardised values."""
    unit, factor = standardised(blocks, col_mask, width)
    products, result = (), ()
    for i in tl.static_range(len(g)):
        products += (g[i] * unit[i],)
    mean, slope = _mean(g, col_mask, width), _mean(products, col_mask, width)
    for i in tl.static_range(len(g)):
        result += ((g[i] - mean - unit[i] * slope) * factor,)
    return result


@triton.jit
def normalised(c: tl.tensor, norm: Norm | None) -> tl.tensor:
    if norm is not None:
        c = standardised((c,), norm.col_mask, norm.width)[0][0] * norm.gain + norm.shift
    return c


@triton.jit
def normalised_backward(g: tl.tensor, c: tl.tensor, norm: Norm | None) -> tl.tensor:
    """The gradient of c. Those of the gain and shift are stored by token, to be summed later."""
    if norm is not None:
        unit = standardised((c,), norm.col_mask, norm.width)[0][0]
        tl.store(norm.record, g * unit, norm.present)
        tl.store(norm.record + norm.width, g, norm.present)
        g = standardised_backward((g * norm.gain,), (c,), norm.col_mask, norm.width)[0]
    return g
