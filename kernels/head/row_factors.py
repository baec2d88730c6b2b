"""The factor r of each token's gradient: made with the plain loss, scaled, and applied to rows.

The first two kernels are one program each, in place of two dozen PyTorch ops. N is tiny beside the
GEMMs. diag(r) X then puts the factors on the small side of a gradient's GEMM.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.head.operands import Targets
from nlm.kernels.runtime.launch import cdiv, launch

TOKENS = tl.constexpr(2048)  # that one program takes at a time
ROWS, COLUMNS = 16, 128


@triton.jit(do_not_specialize=["N"])
def nlm_reduce_loss(
    losses: tl.tensor, totals: tl.tensor, weights: tl.tensor, divisor: tl.tensor | None,
    result: tl.tensor, factors: tl.tensor, N: tl.tensor, logit_scale: tl.tensor,
    SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """The weighted losses, and the factors that make the stored exponentials their gradient."""
    sums, count = tl.zeros((TOKENS,), tl.float32), 1.0
    if divisor is not None:
        count = tl.load(divisor)
    for start in range(0, N, TOKENS):
        n = indices(start, TOKENS)
        weight, total = tl.load(weights + n, n < N, 0.0), tl.load(totals + n, n < N, 1.0)
        loss = tl.where(weight == 0.0, 0.0, tl.load(losses + n, n < N, 0.0) * weight)
        factor = weight / count / total * logit_scale
        tl.store(factors + n, tl.where(weight == 0.0, 0.0, factor), n < N)
        if SUMS:
            sums += loss
        else:
            tl.store(result + n, loss, n < N)
    if SUMS:
        tl.store(result, tl.sum(sums, 0) / count)


def reduce_loss(
    losses: Tensor, totals: Tensor, targets: Targets, reduction: str, logit_scale: float
) -> tuple[Tensor, Tensor]:
    sums, factors = reduction != "none", torch.empty_like(losses)
    result = torch.empty(() if sums else losses.shape, dtype=losses.dtype, device=losses.device)
    launch(
        nlm_reduce_loss, (1,), losses.device, losses, totals, targets.weights,
        targets.total if reduction == "mean" else None, result, factors, losses.shape[0],
        logit_scale, SUMS=sums, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return result, factors


@triton.jit(do_not_specialize=["N"])
def nlm_scale_by_grad_output(
    factors: tl.tensor, upstream: tl.tensor, out: tl.tensor, N: tl.tensor, stride: tl.tensor
) -> None:
    for start in range(0, N, TOKENS):
        n = indices(start, TOKENS)
        a, b = tl.load(factors + n, n < N, 0.0), tl.load(upstream + n * stride, n < N, 0.0)
        tl.store(out + n, tl.where((a == 0.0) | (b == 0.0), 0.0, a * b), n < N)


def scale_by_grad_output(factors: Tensor, upstream: Tensor) -> Tensor:
    """A zero on either side gives 0, even beside a NaN."""
    out, stride = torch.empty_like(factors), upstream.stride(0) if upstream.dim() else 0
    launch(
        nlm_scale_by_grad_output,
        (1,),
        out.device,
        factors,
        upstream,
        out,
        out.shape[0],
        stride,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["N"])
def nlm_scale_rows(
    source: tl.tensor, scale: tl.tensor, out: tl.tensor, N: tl.tensor,
    source_row: tl.tensor, source_step: tl.tensor, scale_step: tl.tensor,
    D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = scale * [source, 1, 0, 0, ...]. A program owns ROWS x COLUMNS entries."""
    n = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    d = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    values = tl.load(source + n * source_row + d * source_step, (n < N) & (d < D), 0.0)
    factor = tl.load(scale + n * scale_step, n < N, 0.0)
    values = tl.where(d == D, 1.0, values.to(tl.float32)) * factor
    tl.store(out + n * WIDTH + d, tl.where(factor == 0.0, 0.0, values), (n < N) & (d < WIDTH))


def scale_rows(source: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fill the contiguous `out`, which may be `source`. A scale of 0 gives 0 even from a NaN.

    If `out` is wider than `source`, its next column gets the scale itself, and the rest zeros.
    """
    N, width = out.shape
    launch(
        nlm_scale_rows, (cdiv(N, ROWS), cdiv(width, COLUMNS)), out.device,
        source, scale, out, N, *source.stride(), scale.stride(0),
        D=source.shape[1], WIDTH=width, ROWS=ROWS, COLUMNS=COLUMNS,
    )  # fmt: skip
