"""Elman's recurrent language model: embed, step, predict."""

import torch
from torch import Tensor, nn

from nlm.layers.cells import RNNCell
from nlm.layers.head import LinearSoftmax


class ElmanModel(nn.Module):
    """The embedding is also the head's weight, which halves what a small text has to teach."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.cell = RNNCell(hidden_size, hidden_size)
        self.head = LinearSoftmax(hidden_size, vocab_size)
        self.dropout = nn.Dropout(dropout)
        self.embedding.weight = self.head.weight

    def compose(self, ids: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The states after each of the (T, B) ids, as (T, B, H), and the last of them."""
        states = []
        for x in self.dropout(self.embedding(ids)):
            state = self.cell(x, state)
            states.append(state)
        return self.dropout(torch.stack(states)), states[-1]

    def forward(
        self, ids: Tensor, targets: Tensor, state: Tensor | None, reduction: str = "mean"
    ) -> tuple[Tensor, Tensor]:
        """The loss of predicting (T, B) targets, and the state to go on from."""
        states, state = self.compose(ids, state)
        return self.head(states, targets, reduction=reduction), state.detach()

    @torch.no_grad()
    def sample(self, first: int, length: int, temperature: float, banned: int) -> list[int]:
        """`length` ids that follow `first`. `banned` is never drawn."""
        ids = torch.tensor([[first]], device=self.head.weight.device)
        drawn, state = [], None
        for _ in range(length):
            _, state = self.compose(ids, state)
            probabilities = self.head(state, temperature=temperature)
            probabilities[:, banned] = 0
            ids = probabilities.multinomial(1)
            drawn.append(int(ids))
        return drawn
