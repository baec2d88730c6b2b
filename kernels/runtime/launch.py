"""The one place where a kernel is started."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)

# While there is one, a launch on meta tensors compiles its kernel and hands it to the last.
collectors: list[Callable[[Any], None]] = []

if INTERPRETED:
    from nlm.kernels.runtime.interpreter import repair

    repair()


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Run `kernel` on `device` and its current stream. An empty grid runs nothing."""
    if 0 in grid:
        return
    options.setdefault("enable_fp_fusion", True)  # the default until Triton 3.10
    kind = device.type
    if kind == "meta":
        if collectors:
            collectors[-1](kernel.run(*args, grid=grid, warmup=True, **options))
    elif kind == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        kernel.run(*args, grid=grid, warmup=False, **options)


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot` defaults to TF32. Take that only where PyTorch's own products would."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def row_alignment(*strides: int) -> int:
    """The ALIGN of `arithmetic.rows_at` for these row strides."""
    return math.gcd(8, *strides)


def count_tiles(size: int, tile: int) -> int:
    """`triton.cdiv`, without the microsecond that its constexpr wrapper costs on every launch."""
    return -(-size // tile)


def power_of_two(size: int, least: int) -> int:
    """The block that holds `size` values. Small sizes share one, and so one compiled kernel."""
    return max(1 << (size - 1).bit_length(), least)
