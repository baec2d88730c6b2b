"""A recurrent language model: embed, recur, predict."""

from typing import Any

import torch
from torch import Tensor, nn

from nlm.layers.head import LinearSoftmax
from nlm.layers.recurrent import GRU, LSTM, RNN

LAYERS = {"rnn": RNN, "gru": GRU, "lstm": LSTM}


class RecurrentModel(nn.Module):
    """The embedding is also the head's weight, which halves what a small text has to teach."""

    def __init__(self, kind: str, vocab_size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.layer = LAYERS[kind](hidden_size, hidden_size)
        self.head = LinearSoftmax(hidden_size, vocab_size)
        self.dropout = nn.Dropout(dropout)
        self.embedding.weight = self.head.weight

    def compose(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The output after each of the (T, B) ids, as (T, B, H), and the last state, detached."""
        output, state = self.layer(self.dropout(self.embedding(ids)), state)
        state = state.detach() if isinstance(state, Tensor) else tuple(s.detach() for s in state)
        return self.dropout(output), state

    def forward(
        self, ids: Tensor, targets: Tensor, state: Any, reduction: str = "mean"
    ) -> tuple[Tensor, Any]:
        """The loss of predicting (T, B) targets, and the state to go on from."""
        output, state = self.compose(ids, state)
        return self.head(output, targets, reduction=reduction), state

    @torch.no_grad()
    def sample(self, first: int, length: int, temperature: float, banned: int) -> list[int]:
        """`length` ids that follow `first`. `banned` is never drawn."""
        ids = torch.tensor([[first]], device=self.head.weight.device)
        drawn, state = [], None
        for _ in range(length):
            output, state = self.compose(ids, state)
            probabilities = self.head(output[0], temperature=temperature)
            probabilities[:, banned] = 0
            ids = probabilities.multinomial(1)
            drawn.append(int(ids))
        return drawn
