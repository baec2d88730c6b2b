"""What turns the embeddings of a prefix into one vector."""

import torch
from torch import Tensor, nn

State = list[Tensor]  # what a composition remembers of earlier tokens; empty at the start


class Composition(nn.Module):
    """`composition(ids, embedding, state)` takes ids (B, T).

    It gives a vector for each prefix, (B, T, width), and the state to go on from.
    """

    width: int


def with_history(x: Tensor, history: Tensor | None, length: int) -> tuple[Tensor, Tensor]:
    """`x` with the `length` steps before it, zeros at first, and the history for the next call."""
    if history is None:
        history = x.new_zeros(len(x), length, *x.shape[2:])
    joined = torch.cat([history.to(x.dtype), x], 1)
    return joined, joined[:, x.shape[1] :]
