"""PyTorch's modes, which change what its own ops do."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Fused ops have no rules for them."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)
