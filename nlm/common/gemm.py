"""A matmul that accumulates in at least float32 on every device."""

import math

import torch
from torch import Tensor

from nlm.common import onednn

SIDE = 512  # of the pieces that a CPU widens at a time, which stay in its cache
PIECE_BYTES = 4 * 4  # for each entry of a piece: two operands, a sum and a spare, in float32


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def has_native_gemm(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device's own matmul of `dtype` can give a float32 result.

    A CPU's cannot, and its bfloat16 result is too coarse for logits far from zero.
    """
    if dtype == acc_dtype(dtype) or device.type == "meta":
        return True
    if device.type != "cuda":
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_properties(device).major >= 8


def upcast_bytes(device: torch.device, budget: int | None) -> int:
    """What `gemm` holds if it has to widen. A GPU needs few launches, and so large pieces."""
    least = PIECE_BYTES * SIDE**2
    most = least * {"cpu": 1, "cuda": 64}.get(device.type, 4)
    return most if budget is None else min(max(budget // 8, least), most)


def suits_onednn(a: Tensor, b: Tensor, out: Tensor) -> bool:
    if not (onednn.FASTER and out.is_cpu and a.dtype == b.dtype == out.dtype == torch.float32):
        return False
    large = len(b) >= onednn.SHALLOWEST and out.numel() * len(b) >= onednn.LEAST
    return large and bool(torch.backends.mkldnn.enabled)


def gemm(
    a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False, budget: int | None = None
) -> None:
    """out = a @ b, or out += a @ b. Only a wide `out` may accumulate.

    `budget` is the whole call's. With none, a CPU may take `onednn.SPARE_BYTES` to be faster.
    """
    if out.is_meta:  # before torch 2.13, `out_dtype` with `out` raises for these
        return
    mixed = a.dtype != b.dtype or out.itemsize < a.itemsize
    if mixed or not has_native_gemm(a.dtype, a.device):
        side = math.isqrt(upcast_bytes(a.device, budget) // PIECE_BYTES) // 128 * 128
        _upcast_gemm(a, b, out, accumulate, side)
    elif budget is None and suits_onednn(a, b, out):
        onednn.gemm(a, b, out, accumulate)
    elif out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(accumulate))
    elif accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)


def _upcast_gemm(a: Tensor, b: Tensor, out: Tensor, accumulate: bool, side: int) -> None:
    for rows in spans(out.shape[0], side):
        for columns in spans(out.shape[1], side):
            piece = out[rows, columns]
            total = piece.float() if accumulate else torch.zeros_like(piece, dtype=torch.float32)
            for depth in spans(a.shape[1], side):
                total.addmm_(a[rows, depth].float(), b[depth, columns].float())
            piece.copy_(total)


def thin_upcast_gemm(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """x @ weight.T for a few rows of x. Whole rows of the weight are widened into one buffer."""
    x, rows = x.to(out.dtype), max(3 * SIDE * SIDE // max(x.shape[1], 1), 1)
    buffer = x.new_empty(min(rows, len(weight)), x.shape[1])
    for piece, into in zip(weight.split(rows), out.split(rows, 1), strict=True):
        torch.mm(x, buffer[: len(piece)].copy_(piece).T, out=into)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Rows that repeat are added in a fixed order, which each device has another op for."""
    if total.is_cpu:
        total.index_add_(0, rows, values)
    else:
        total.index_put_((rows,), values, accumulate=True)
