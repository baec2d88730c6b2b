"""Checks that steps and layers share."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.checks import ArgumentTypeError, check_device, check_shape, check_tensor

WAY_OUT = 'run its forward pass inside `with nlm.backend("torch")`'


def split_state(hx: Any, count: int = 2) -> tuple[Any, ...]:
    if hx is None:
        return (None,) * count
    # torch.nn only indexes it, so people also pass the parts stacked.
    if isinstance(hx, tuple | list | Tensor) and len(hx) == count:
        return tuple(hx)
    needs = "a pair of tensors, (h, c)" if count == 2 else f"{count} tensors, one for each state"
    raise ArgumentTypeError(f"hx is a {type(hx).__name__}, and must be {needs}")


def check_memory(
    name: str, c: Any, input: Tensor, dtype: torch.dtype, shape: tuple[int, ...], because: str
) -> None:
    check_device(name, check_tensor(name, c), input.device)
    if c.dtype not in (dtype, acc_dtype(dtype), input.dtype):
        needs = dtype if dtype == acc_dtype(dtype) else f"{dtype} or torch.float32"
        raise ArgumentTypeError(f"{name} has dtype {c.dtype}, and needs {needs}")
    check_shape(name, c, shape, because)


def check_resets(resets: Tensor, input: Tensor) -> None:
    check_device("resets", check_tensor("resets", resets), input.device)
    if resets.dtype != torch.bool:
        raise ArgumentTypeError(f"resets has dtype {resets.dtype}, and needs torch.bool")
    check_shape("resets", resets, input.shape[:-1], "input without its last axis")


def read_resets(resets: Tensor, input: Tensor) -> Tensor:
    """As booleans. Rollout buffers keep floats or integers, and not zero means reset."""
    if check_tensor("resets", resets).dtype != torch.bool and not resets.is_complex():
        resets = resets != 0
    check_resets(resets, input)
    return resets
