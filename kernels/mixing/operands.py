"""What the mixing launchers and their fallbacks take. This module does not import Triton."""

from typing import NamedTuple

from torch import Tensor

UNGATED = ("identity", "relu", "gelu", "swish", "tanh", "sigmoid")
# A gated unit is value * f(gate). Its weight has the values' rows first, as `torch.glu` has.
GATED = {"glu": "sigmoid", "bilinear": "identity", "reglu": "relu", "geglu": "gelu"}
GATED["swiglu"] = "swish"
ACTIVATIONS = (*GATED, *UNGATED)

CHUNK = 16  # a scan keeps its state for backward once in this many steps


def projections(activation: str) -> int:
    return 2 if activation in GATED else 1


class Scan(NamedTuple):
    """A scan's operands, with S values of state for each of H channels."""

    x: Tensor  # (B, T, H)
    delta: Tensor  # (B, T, H)
    A: Tensor  # (H, S)
    B: Tensor  # (B, T, S)
    C: Tensor  # (B, T, S)
    D: Tensor | None  # (H,)
    state: Tensor | None  # (B, H, S)
    resets: Tensor | None  # (B, T)
