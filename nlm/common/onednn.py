"""GEMMs through oneDNN, on the CPUs where that is faster than PyTorch's float32 `mm`.

That calls MKL, which leaves AVX-512 unused on AMD's processors, and 16-bit instructions on all.
"""

import torch
from torch import Tensor

from nlm.torch_private import onednn_linear as linear

SIDE = 512  # a piece of an operand or of the result holds at most its square
SPARE_BYTES = 6 * SIDE * SIDE * 4
LEAST, SHALLOWEST = 2**26, 128  # the multiplications, and the depth, that repay the copies

_cpu: dict = getattr(torch.cpu, "get_capabilities", dict)()
_INSTRUCTIONS = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("avx512_fp16",)}
NATIVE_DTYPES = {
    dtype
    for dtype, names in _INSTRUCTIONS.items()
    if any(map(_cpu.get, names)) and torch.backends.mkldnn.is_available()
}
# Without AMX, Intel's bfloat16 GEMM is no faster than its float32 one once both are compute-bound.
FAST_BFLOAT16 = bool(_cpu.get("amx_bf16")) or "AMD" in _cpu.get("cpu_name", "")
FASTER = (
    "AMD" in _cpu.get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
)


def gemm(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    if a.stride(1) != 1 and b.shape[1] < len(a):  # oneDNN wants rows of `a`, so take the smaller
        a, b, out = b.T, a.T, out.T
    height = min(len(a), SIDE)
    depth = min(len(b), SIDE * SIDE // max(height, min(b.shape[1], SIDE)))
    width = SIDE * SIDE // max(height, depth)
    for rows, totals in zip(a.split(height), out.split(height), strict=True):
        for step, (left, right) in enumerate(
            zip(rows.split(depth, 1), b.split(depth), strict=True)
        ):
            left = left.contiguous()
            for columns, total in zip(right.split(width, 1), totals.split(width, 1), strict=True):
                # Its fast code needs an operand without gaps, in either order.
                weight = columns.T if columns.T.is_contiguous() else columns.contiguous().T
                part = linear(left, weight)
                total.add_(part) if accumulate or step else total.copy_(part)


def is_native(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for this 16-bit dtype, and PyTorch may use them."""
    return dtype in NATIVE_DTYPES and bool(torch.backends.mkldnn.enabled)


def suits_bfloat16(a: Tensor, b: Tensor) -> bool:
    large = a.is_cpu and a.numel() * b.shape[1] >= LEAST
    return FAST_BFLOAT16 and large and is_native(torch.bfloat16)


def bfloat16_gemm(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """The operands, and the sum of each piece, are rounded to bfloat16."""
    for rows, totals in zip(a.split(SIDE), out.split(SIDE), strict=True):
        for columns, into in zip(b.split(2 * SIDE, 1), totals.split(2 * SIDE, 1), strict=True):
            total = into.float() if accumulate else torch.zeros_like(into, dtype=torch.float32)
            for left, right in zip(rows.split(2 * SIDE, 1), columns.split(2 * SIDE), strict=True):
                total += left.bfloat16() @ right.bfloat16()
            into.copy_(total)
