"""The arguments that every head function takes."""

import math
import re
from types import ModuleType

from torch import Tensor

from nlm.fallback import head as fallback
from nlm.functional.checks import check_shape, common_dtype
from nlm.functional.wiring import refuse_transforms

WAY_OUT = "write that part with torch.nn.functional, as softmax or cross_entropy of linear"

UNITS = {"": 1, "B": 1}
for _power, _prefix in enumerate("KMGT", start=1):
    UNITS |= {f"{_prefix}B": 1000**_power, f"{_prefix}IB": 1024**_power}


def budget_in_bytes(memory_budget: int | float | str | None) -> int | None:
    if memory_budget is None:
        return None
    size = 0.0
    if isinstance(memory_budget, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([A-Z]*)\s*", memory_budget.upper())
        if match is not None and match.group(2) in UNITS:
            size = float(match.group(1)) * UNITS[match.group(2)]
    elif isinstance(memory_budget, int | float) and not isinstance(memory_budget, bool):
        size = memory_budget
    if not 1 <= size < 2**63:
        raise ValueError(
            f"memory_budget is {memory_budget!r}, and must be a positive number of bytes or a "
            'size such as "512MiB"'
        )
    return int(size)


def positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}, and must be positive and finite")
    return float(value)


def operands(
    op: str, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the head's tensors, apply autocast, and give `input` the shape (N, D)."""
    refuse_transforms(op, WAY_OUT)
    names = ("input", "linear_weight", "linear_bias")
    dtype = common_dtype(names, (input, linear_weight, linear_bias))
    if input.dim() == 0:
        raise ValueError("input has shape (), and needs (..., D)")
    D = input.shape[-1]
    if linear_weight.dim() != 2 or linear_weight.shape[1] != D:
        raise ValueError(
            f"linear_weight has shape {tuple(linear_weight.shape)}, "
            f"and needs (V, {D}) to match input"
        )
    if linear_bias is not None:  # any float dtype is added in float32, so it needs no cast
        check_shape("linear_bias", linear_bias, linear_weight.shape[:1], "linear_weight")
    x = input.to(dtype).reshape(math.prod(input.shape[:-1]), D)
    return x, linear_weight.to(dtype), linear_bias


def launchers(kernels: bool) -> ModuleType:
    """The Triton launchers or their twins. Triton is first imported here."""
    if not kernels:
        return fallback
    import nlm.kernels.head.launchers as launchers

    return launchers
