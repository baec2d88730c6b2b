"""The gradient of softmax or log-softmax with respect to a block of logits, from the output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, indices
from nlm.kernels.head.logits import cap, load_bias, times_slope
from nlm.kernels.head.operands import Head
from nlm.kernels.runtime.launch import cdiv, launch

BLOCK = 2048


@triton.jit
def nlm_upstream_totals(
    output: tl.tensor, upstream: tl.tensor, out: tl.tensor, V: tl.tensor,
    output_row: tl.tensor, upstream_row: tl.tensor, upstream_step: tl.tensor,
    BLOCK: tl.constexpr, LOG: tl.constexpr,
) -> None:  # fmt: skip
    """Σ g for log-softmax, Σ g p / Σ p for softmax. A program owns one token.

    Σ p is 1 but for the rounding of p, and dividing by it removes that rounding from g - Σ g p.
    """
    n = tl.program_id(0).to(tl.int64)
    terms, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        v = indices(start, BLOCK)
        g = tl.load(upstream + n * upstream_row + v * upstream_step, v < V, 0.0).to(tl.float32)
        if not LOG:
            p = tl.load(output + n * output_row + v, v < V, 0.0).to(tl.float32)
            g *= p
            mass += p
        terms += g
    tl.store(out + n, tl.sum(terms, 0) if LOG else tl.sum(terms, 0) / tl.sum(mass, 0))


def upstream_totals(output: Tensor, upstream: Tensor, log: bool) -> Tensor:
    """The one number for each token that `softmax_gradient` needs from the whole row."""
    N, V = output.shape
    out = torch.empty(N, dtype=torch.float32, device=output.device)
    launch(
        nlm_upstream_totals, (N,), output.device,
        output, upstream, out, V, output.stride(0), *upstream.stride(), BLOCK=BLOCK, LOG=log,
    )  # fmt: skip
    return out


@triton.jit
def nlm_softmax_gradient(
    output: tl.tensor, upstream: tl.tensor, totals: tl.tensor, pre_cap: tl.tensor,
    bias: tl.tensor, out: tl.tensor, V: tl.tensor, width: tl.tensor, output_row: tl.tensor,
    upstream_row: tl.tensor, upstream_step: tl.tensor, stride_bias: tl.tensor,
    temperature: tl.tensor, softcap: tl.tensor, BLOCK: tl.constexpr, LOG: tl.constexpr,
) -> None:  # fmt: skip
    """G = slope / temperature * (g - exp(y) total for log-softmax, y (g - total) for softmax).

    A program owns BLOCK classes of one token. It reads y and g, and X Wᵀ if there is a cap.
    """
    n, v = tl.program_id(0).to(tl.int64), indices(tl.program_id(1) * BLOCK, BLOCK)
    y = tl.load(output + n * output_row + v, v < V, 0.0).to(tl.float32)
    g = tl.load(upstream + n * upstream_row + v * upstream_step, v < V, 0.0).to(tl.float32)
    total = tl.load(totals + n)
    values = g - tl.exp2(y * LOG2_E) * total if LOG else y * (g - total)
    if softcap is not None:
        biased = tl.load(pre_cap + n * V + v, v < V, 0.0) + load_bias(bias, stride_bias, v, v < V)
        values = times_slope(values, cap(biased, softcap, False), softcap)
    tl.store(out + n * width + v, values * (1.0 / temperature), v < width)


def softmax_gradient(
    head: Head,
    output: Tensor,
    upstream: Tensor,
    totals: Tensor,
    pre_cap: Tensor | None,
    out: Tensor,
    log: bool,
) -> None:
    """Fill the contiguous `out` with the gradient of X Wᵀ + b. A cap needs `pre_cap`, X Wᵀ."""
    N, V = output.shape
    launch(
        nlm_softmax_gradient, (N, cdiv(V, BLOCK)), out.device,
        output, upstream, totals, pre_cap, head.bias, out, V, out.shape[1], output.stride(0),
        *upstream.stride(), 0 if head.bias is None else head.bias.stride(0),
        head.temperature, head.softcap, BLOCK=BLOCK, LOG=log,
    )  # fmt: skip
