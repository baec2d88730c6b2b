"""The tile of scores that every product kernel of the head starts from."""

import torch
import triton
import triton.language as tl

from nlm.kernels.arithmetic import add_product, indices, quick_tanh, rows_at, tanh
from nlm.kernels.head import operands

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
VANISHING = tl.constexpr(operands.VANISHING)

# Programs that run together share this many blocks of tokens, which stay in L2 while W streams by.
GROUP = tl.constexpr(16)


@triton.jit
def turns(tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes.

    A constant 1 lets the compiler drop the loop, and with it a fifth of the registers.
    """
    if PERSISTENT:
        count = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))
    else:
        count = 1
    return count


@triton.jit
def locate(
    turn: tl.tensor, token_blocks: tl.tensor, word_blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token block and word block of the tile that this program takes in its `turn`."""
    tile = tl.program_id(0) + turn * tl.num_programs(0)
    first = tile // (GROUP * word_blocks) * GROUP
    height = tl.minimum(token_blocks - first, GROUP)
    within = tile - first * word_blocks
    return first + within % height, within // height


@triton.jit
def product_tile(
    x: tl.tensor,
    w: tl.tensor,
    n0: tl.tensor,
    v0: tl.tensor,
    N: tl.tensor,
    V: tl.tensor,
    x_row: tl.tensor,
    x_step: tl.tensor,
    w_row: tl.tensor,
    w_step: tl.tensor,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """The tile of X Wᵀ whose corner is (n0, v0), in float32. It is zero past either edge."""
    total = tl.zeros((BLOCK_N, BLOCK_V), tl.float32)
    if DESCRIPTORS:
        for d in range(0, D, BLOCK_D):
            total = tl.dot(x.load([n0, d]), w.load([v0, d]).T, total, input_precision=PRECISION)
    else:
        n, v = indices(n0, BLOCK_N), indices(v0, BLOCK_V)
        total = add_product(
            total, rows_at(x, n, x_row, ALIGN), n < N, x_step,
            rows_at(w, v, w_row, ALIGN), v < V, w_step,
            D, BLOCK_D, x.dtype.element_ty, PRECISION,
        )  # fmt: skip
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, tile.shape[0], 2, tile.shape[1] // 2), 0, 2, 1))


@triton.jit
def strips(tile: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Cut a tile into 1, 2 or 4 column strips. An epilogue on the whole of a large tile spills."""
    if PARTS == 1:
        parts = (tile,)
    else:
        left, right = _halves(tile)
        if PARTS == 2:
            parts = (left, right)
        else:
            first, second = _halves(left)
            third, fourth = _halves(right)
            parts = (first, second, third, fourth)
    return parts


@triton.jit
def load_bias(bias: tl.tensor, step: tl.tensor, v: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The biases of words `v` in float32, and -inf where they are not `inside` the vocabulary."""
    if bias is None:
        values = tl.where(inside, 0.0, -float("inf"))
    else:
        values = tl.load(bias + v * step, inside, -float("inf")).to(tl.float32)
    return values


@triton.jit
def cap(value: tl.tensor, softcap: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if softcap is not None:
        ratio = value * (1.0 / softcap)
        value = quick_tanh(ratio) if QUICK else tanh(ratio)
    return value


@triton.jit
def biased_strips(
    product: tl.tensor,
    bias: tl.tensor,
    step: tl.tensor,
    v0: tl.tensor,
    V: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    if bias is not None:
        v = indices(v0, product.shape[1])
        product += load_bias(bias, step, v, v < V)[None, :]
    return strips(product, PARTS)


@triton.jit
def scores_of(
    strip: tl.tensor, remaining: tl.tensor, bias: tl.tensor, softcap: tl.tensor, QUICK: tl.constexpr
) -> tl.tensor:
    """Cap one of the `biased_strips`. Columns from `remaining` on are -inf."""
    if softcap is not None or bias is None:
        beyond = tl.where(tl.arange(0, strip.shape[1]) < remaining, 0.0, -float("inf"))
        strip = cap(strip, softcap, QUICK) + beyond[None, :]
    return strip


@triton.jit
def times_slope(value: tl.tensor, score: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Carry a gradient back through the cap. The clamp serves scores that were masked to -inf."""
    if softcap is not None:
        value *= tl.maximum(1.0 - score * score, 0.0)
    return value


@triton.jit
def store_strip(
    out: tl.tensor,
    values: tl.tensor,
    n0: tl.tensor,
    v0: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    out_row: tl.tensor,
    DESCRIPTOR: tl.constexpr,
) -> None:
    if DESCRIPTOR:
        out.store([n0, v0], values.to(out.dtype))
    else:
        n, v = indices(n0, values.shape[0]), v0 + tl.arange(0, values.shape[1])
        inside = (n < N)[:, None] & (v < width)[None, :]
        tl.store(out + n[:, None] * out_row + v[None, :], values, inside)
