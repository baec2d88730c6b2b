"""The arguments that every head function takes."""

import math
import re
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.checks import (
    ArgumentError,
    ArgumentTypeError,
    check_device,
    check_shape,
    check_tensor,
    check_values,
    common_dtype,
)
from nlm.functional.head.options import Options
from nlm.functional.wiring import refuse_transforms, shared_cast, wants_gradient

WAY_OUT = "write that part with torch.nn.functional, as softmax or cross_entropy of linear"

REDUCTIONS = ("mean", "sum", "none")
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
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
        raise ArgumentError(
            f"memory_budget is {memory_budget!r}, and must be a positive number of bytes or a "
            'size such as "512MiB"'
        )
    return int(size)


def _real(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, int | Real)):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, and must be a number")
    return float(value)


def number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """A finite number from `least` to `most`."""
    real = _real(name, value)
    if not (least <= real <= most and real < math.inf):
        needs = f"from {least} to {most}" if most < math.inf else f"finite and at least {least}"
        raise ArgumentError(f"{name} is {value}, and must be {needs}")
    return real


def positive(name: str, value: Any) -> float:
    real = _real(name, value)
    if not 0 < real < math.inf:
        raise ArgumentError(f"{name} is {value}, and must be positive and finite")
    return real


def check_sample_fraction(sampled_backward: float | None) -> float | None:
    if sampled_backward is not None and not 0 < _real("sampled_backward", sampled_backward) <= 1:
        raise ArgumentError(
            f"sampled_backward is {sampled_backward}, and must be a share of the vocabulary above "
            "0 and at most 1, or None"
        )
    return None if sampled_backward is None else float(sampled_backward)


def check_generator(generator: object, x: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        raise ArgumentTypeError(
            f"generator is a {type(generator).__name__}, and must be a torch.Generator"
        )
    if generator.device.type != x.device.type and not x.is_meta:
        raise ArgumentError(f"generator is on {generator.device}, and needs {x.device} like input")


def uniform(size: tuple[int, ...], x: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is None:  # the compiler takes no `generator`, not even None
        return torch.rand(size, dtype=acc_dtype(x.dtype), device=x.device)
    return torch.rand(size, dtype=acc_dtype(x.dtype), device=x.device, generator=generator)


def cap_of(softcap: float | None, name: str = "softcap") -> float | None:
    return None if softcap is None else positive(name, softcap)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise ArgumentTypeError(f"{name} is {value!r}, and must be an integer")
    return int(value)


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}, and must be one of {choices}")
    return value


def check_ids(name: str, ids: Tensor, input: Tensor) -> None:
    check_device(name, check_tensor(name, ids), input.device)
    if ids.dtype not in INTEGERS:
        raise ArgumentTypeError(
            f"{name} has dtype {ids.dtype}, and needs integer ids, such as int64"
        )


def check_range(name: str, ids: Tensor, ignore_index: int, V: int) -> None:
    ids = ids.long()
    valid = ((ids >= 0) & (ids < V)) | (ids == ignore_index)
    needs = f"needs ids from 0 to {V - 1}, or ignore_index ({ignore_index})"
    check_values(name, ids, valid, needs, IndexError)


def labels_of(name: str, ids: Tensor, ignore_index: int, V: int) -> Tensor:
    """The ids, contiguous and in int64, with -1 for those that are ignored."""
    ids = ids.long()
    check_range(name, ids, ignore_index, V)
    return ids.masked_fill(ids == ignore_index, -1).contiguous()


def constant(
    name: str, values: Tensor | None, shape: tuple[int, ...], because: str, input: Tensor
) -> Tensor | None:
    """Check a tensor of real numbers that gets no gradient, and flatten it."""
    if values is None:
        return None
    check_device(name, check_tensor(name, values), input.device)
    check_shape(name, values, shape, because)
    if values.is_complex():
        raise ArgumentTypeError(f"{name} has dtype {values.dtype}, and needs real numbers")
    if wants_gradient(values):
        raise ArgumentError(f"{name} requires a gradient, and gets none here; detach it")
    return values.reshape(-1)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes a microsecond to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def operands(
    op: str,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    names: tuple[str, str, str] = ("input", "linear_weight", "linear_bias"),
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Check the head's tensors, apply autocast, and give `input` the shape (N, D)."""
    refuse_transforms(op, WAY_OUT)
    dtype = common_dtype(names, (input, linear_weight, linear_bias))
    if input.dim() == 0:
        raise ArgumentError(f"{names[0]} has shape (), and needs (..., D)")
    D = input.shape[-1]
    if linear_weight.dim() != 2 or linear_weight.shape[1] != D:
        raise ArgumentError(
            f"{names[1]} has shape {tuple(linear_weight.shape)}, "
            f"and needs (V, {D}) to match {names[0]}"
        )
    if linear_bias is not None:  # any float dtype is added in float32, so it needs no cast
        check_shape(names[2], linear_bias, linear_weight.shape[:1], names[1])
    x = input if input.dim() == 2 else input.reshape(math.prod(input.shape[:-1]), D)
    return cast(x, dtype), shared_cast(linear_weight, dtype), linear_bias


def options_for(
    op: str, temperature: float, softcap: float | None, memory_budget: int | str | None, **own: Any
) -> Options:
    """Check the options that every op has."""
    if own.get("sampled_backward") == 1:  # which is exact
        del own["sampled_backward"]
    temperature, budget = positive("temperature", temperature), budget_in_bytes(memory_budget)
    return Options(op, temperature, cap_of(softcap), budget, **own)
