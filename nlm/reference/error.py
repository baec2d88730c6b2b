"""How far a result is from the exact one, and how far it may be."""

import math

import torch
from torch import Tensor


def relative_error(result: Tensor, exact: Tensor, exact_zeros: bool = True) -> float:
    """‖result - exact‖ / ‖exact‖ over the finite entries of `exact`.

    It is infinite unless infinities, NaNs and (with `exact_zeros`) zeros match those of `exact`.
    """
    if result.shape != exact.shape:
        return math.inf
    result, exact = result.detach().double(), exact.detach().double()
    finite = exact.isfinite()
    special = ~finite | (exact == 0) if exact_zeros else ~finite
    same = (result == exact) | (result.isnan() & exact.isnan())
    if not torch.where(special, same, result.isfinite()).all():
        return math.inf
    distance = torch.where(finite, result - exact, 0).norm()
    return (distance / exact.where(finite, 0).norm()).item() if distance else 0.0


def allowed_error(plain_error: float, dtype: torch.dtype, largest_logit: float) -> float:
    """Twice PyTorch's own error, four roundings of `dtype`, and four of the largest logit.

    Where PyTorch's result is not even finite, it earns no allowance.
    """
    summed = torch.promote_types(dtype, torch.float32)
    floor = 2 * torch.finfo(dtype).eps + 2 * torch.finfo(summed).eps * largest_logit
    return floor + (2 * plain_error if math.isfinite(plain_error) else 0.0)
