"""PyTorch's modes, which change what its own ops do."""

import torch
from torch import Tensor


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)
