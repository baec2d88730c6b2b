"""Argument checks that every op shares. Each error says what it got and what it needs."""

import torch
from torch import Tensor

from nlm.functional.wiring import autocast_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, and must be a tensor")
    # A DTensor's data pointer is 0, so a kernel would read nowhere.
    if type(value).__name__ == "DTensor":
        raise TypeError(f"{name} is a DTensor, and must be a plain tensor such as its full_tensor()")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], because: str) -> None:
    if value.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, and needs {tuple(shape)} to match {because}"
        )


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, and must be on {device} like input")


def common_dtype(input: Tensor, **others: Tensor | None) -> torch.dtype:
    """The dtype that an op computes in: autocast's if it applies, else the one all must have."""
    check_tensor("input", input)
    if input.dtype not in FLOATS:
        raise TypeError(f"input has dtype {input.dtype}, and needs one of {FLOATS}")
    device = input.device
    cast = None if input.dtype == torch.float64 else autocast_dtype(device)
    allowed = (input.dtype,) if cast is None else FLOATS[:3]
    for name, value in others.items():
        if value is not None:
            check_tensor(name, value)
            check_device(name, value, device)
            if value.dtype not in allowed:
                raise TypeError(f"{name} has dtype {value.dtype}, and needs {input.dtype} like input")
    return input.dtype if cast is None else cast
