"""Device functions that several kernel families share.

None uses libdevice, so the same source runs on NVIDIA, on AMD and in the interpreter.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def indices(start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`start`, `start + 1`, ... in 64 bits, so that a product with a stride cannot wrap."""
    return (start + tl.arange(0, COUNT)).to(tl.int64)


@triton.jit
def rows_at(base: tl.tensor, rows: tl.tensor, stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Pointers to the starts of `rows`, for a stride that ALIGN divides.

    Triton notices only multiples of 16 by itself, and would load rows of 200 one value at a time.
    """
    return base + rows * (stride // ALIGN) * ALIGN


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """tanh as 1 - 2 / (exp(2x) + 1), to an absolute error of about 3e-7.

    A squared rsqrt is two instructions, where a division is five.
    """
    root = tl.rsqrt(tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    return 1.0 - 2.0 * root * root


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh to float32's relative accuracy.

    1 - 2 / (exp(2x) + 1) cancels near zero, so there a polynomial takes over. Its coefficients
    are a least-squares fit of (tanh(x) / x - 1) / x² for |x| < 0.6.
    """
    s = x * x
    series = -0.0537832827 + s * (0.0207945797 + s * -0.0058938973)
    series = -0.333332975 + s * (0.133319152 + s * series)
    return tl.where(s < 0.36, x + x * s * series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(-x * LOG2_E))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for finite x. The quotient cancels the rounding of 1 + x (Kahan's method)."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1. That cancels near zero, where 2t / (1 - t) with t = tanh(x / 2) does not."""
    t = tanh(0.5 * x)
    return tl.where(tl.abs(x) < 1.0, 2.0 * t / (1.0 - t), tl.exp(x) - 1.0)


@triton.jit
def matmul_accumulate(
    total: tl.tensor,
    a_rows: tl.tensor,
    a_mask: tl.tensor,
    a_step: tl.tensor,
    b_rows: tl.tensor,
    b_mask: tl.tensor,
    b_step: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total + A Bᵀ, given pointers to the start of each row of A and of B, both D long.

    Operands are cast to DTYPE as they arrive, which saves autocast a copy of each.
    """
    d = indices(0, BLOCK_D)
    for start in range(0, D, BLOCK_D):
        a_in, b_in = a_mask[:, None], b_mask[None, :]
        if D % BLOCK_D != 0:
            inside = tl.arange(0, BLOCK_D) < D - start
            a_in, b_in = a_in & inside[None, :], b_in & inside[:, None]
        a = tl.load(a_rows[:, None] + (start + d)[None, :] * a_step, a_in, 0.0)
        b = tl.load(b_rows[None, :] + (start + d)[:, None] * b_step, b_in, 0.0)
        total = tl.dot(a.to(DTYPE), b.to(DTYPE), total, input_precision=PRECISION)
    return total


@triton.jit
def draw(mass: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """For each row of `mass`, a column drawn in proportion to it, from its running sum.

    However the sums round, a column without mass is drawn only from a row that has none.
    """
    lane = tl.arange(0, mass.shape[1])[None, :]
    past = tl.cumsum(mass, 1) > uniform * tl.sum(mass, 1)[:, None]
    first = tl.min(tl.where(past & (mass > 0.0), lane, mass.shape[1]), 1)
    return tl.minimum(first, tl.max(tl.where(mass > 0.0, lane, 0), 1))
