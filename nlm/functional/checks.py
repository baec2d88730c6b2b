"""Argument checks that every op shares. Each error says what it got and what it needs."""

from typing import Any

import torch
from torch import Tensor

from nlm import torch_private
from nlm.functional.exporting import REVERT
from nlm.functional.wiring import autocast_dtype

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)


class ArgumentError(ValueError, RuntimeError):
    """PyTorch raises either for a wrong shape, device or value, and code may catch that."""


class ArgumentTypeError(TypeError, ArgumentError):
    """It raises any of the three for a wrong dtype or type."""


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def check_tensor(name: str, value: object) -> Tensor:
    if type(value) is Tensor:
        return value
    if not isinstance(value, Tensor):
        advice = f"; for torch.fx, {REVERT}" if type(value).__name__.endswith("Proxy") else ""
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, and must be a tensor{advice}")
    if type(value).__name__ == "ExpandedWeight":
        raise ArgumentTypeError(f"{name} is an ExpandedWeight, for per-sample gradients; {REVERT}")
    # A DTensor's data pointer is 0, so a kernel would read nowhere.
    if is_dtensor(value):
        raise ArgumentTypeError(
            f"{name} is a DTensor, and must be a plain tensor such as its full_tensor(). Only the "
            "loss, log-probabilities, top-k and sampling take a linear_weight sharded by rows"
        )
    return value


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}, and must be True or False")


def check_shape(name: str, value: Tensor, shape: tuple[int, ...], because: str) -> None:
    if value.shape != shape:
        raise ArgumentError(
            f"{name} has shape {tuple(value.shape)}, and needs {tuple(shape)} to match {because}"
        )


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ArgumentError(f"{name} is on {value.device}, and must be on {device} like input")


def check_values(
    name: str, values: Tensor, valid: Tensor, needs: str, error: type[Exception] = ArgumentError
) -> None:
    """Raise unless every value is `valid`. A CUDA device asserts, which needs no wait."""
    if values.is_cuda:
        torch_private.assert_async(valid.all(), f"{name} {needs}")
    elif not values.is_meta and not valid.all():
        raise error(f"{name} holds {values[~valid][0].item()}, and {needs}")


def common_dtype(names: tuple[str, ...], tensors: tuple[Tensor | None, ...]) -> torch.dtype:
    """The dtype that an op computes in: autocast's if it applies, else the one all must have.

    The first tensor is the op's input. Only a bias may be None.
    """
    input: Any = tensors[0]
    if type(input) not in PLAIN:
        check_tensor(names[0], input)
    dtype, device = input.dtype, input.device
    if dtype not in FLOATS:
        raise ArgumentTypeError(f"{names[0]} has dtype {dtype}, and needs one of {FLOATS}")
    cast = None if dtype is torch.float64 else autocast_dtype(input)
    for name, value in zip(names[1:], tensors[1:], strict=True):
        # A small step takes tens of microseconds, so the usual case is settled without a call.
        if type(value) in PLAIN and value.dtype is dtype and value.device == device:  # type: ignore[union-attr]
            continue
        if value is None and "bias" in name:
            continue
        tensor = check_tensor(name, value)
        check_device(name, tensor, device)
        if tensor.dtype not in ((dtype,) if cast is None else FLOATS[:3]):
            raise ArgumentTypeError(
                f"{name} has dtype {tensor.dtype}, and needs {dtype} like {names[0]}"
            )
    return dtype if cast is None else cast
