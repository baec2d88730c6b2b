"""Elman, GRU, LSTM and sLSTM compositions."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from nlm.layers.recurrent import RecurrentBase
from nlm.layers.traced import SLSTM
from nlm.models.architecture import Architecture
from nlm.models.composition import Composition, State


class Recurrence(Composition):
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.width, self.dropout = a.hidden, nn.Dropout(a.dropout)
        cell = (a.activation or "tanh") if a.model == "rnn" else a.model
        kind: Any = (
            partial(SLSTM, heads=a.heads) if cell == "slstm" else partial(RecurrentBase, cell)
        )
        self.layers = kind(
            a.features, a.hidden, a.layers, bias=a.bias, batch_first=True,
            dropout=a.dropout if a.layers > 1 else 0.0,
        )  # fmt: skip

    def forward(self, ids: Tensor, embedding: nn.Embedding, state: State) -> tuple[Tensor, State]:
        hx = state[0] if len(state) == 1 else tuple(state) or None
        output, final = self.layers(self.dropout(embedding(ids)), hx)
        return output, [final] if isinstance(final, Tensor) else list(final)
