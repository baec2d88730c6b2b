"""Checks that steps and layers share."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.checks import ArgumentTypeError, check_device, check_shape, check_tensor

WAY_OUT = 'run its forward pass inside `with nlm.backend("torch")`'


def split_state(hx: Any) -> tuple[Any, Any]:
    if hx is None:
        return None, None
    # torch.nn only indexes it, so people also pass the two stacked.
    if isinstance(hx, tuple | list | Tensor) and len(hx) == 2:
        return hx[0], hx[1]
    raise ArgumentTypeError(f"hx is a {type(hx).__name__}, and must be a pair of tensors, (h, c)")


def check_memory(
    c: Any, input: Tensor, dtype: torch.dtype, shape: tuple[int, ...], because: str
) -> None:
    check_device("hx[1]", check_tensor("hx[1]", c), input.device)
    if c.dtype not in (dtype, acc_dtype(dtype), input.dtype):
        needs = dtype if dtype == acc_dtype(dtype) else f"{dtype} or torch.float32"
        raise ArgumentTypeError(f"hx[1] has dtype {c.dtype}, and needs {needs}")
    check_shape("hx[1]", c, shape, because)


def check_resets(resets: Tensor, input: Tensor) -> None:
    check_device("resets", check_tensor("resets", resets), input.device)
    if resets.dtype != torch.bool:
        raise ArgumentTypeError(f"resets has dtype {resets.dtype}, and needs torch.bool")
    check_shape("resets", resets, input.shape[:-1], "input without its last axis")
