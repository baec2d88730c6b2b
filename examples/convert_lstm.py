"""Move an existing LSTM language model to nlm, and see that it gives the same results."""

import logging

import torch
from torch import Tensor, nn

import nlm
from nlm import functional as F

V, H = 10_000, 200


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(V, H), nn.LSTM(H, H, 2), nn.Linear(H, V)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lstm(self.embedding(ids))[0]


logging.basicConfig(level=logging.INFO, format="%(message)s")
device = "cuda" if torch.cuda.is_available() else "cpu"
model, ids = Model().to(device), torch.randint(V, (21, 20), device=device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
before = nn.functional.cross_entropy(model.head(model(ids[:-1])).flatten(0, 1), ids[1:].flatten())

nlm.convert(model)  # the optimiser made above still works
print(f"loss before converting: {before:.3f}")
for step in range(5):
    # convert cannot know which nn.Linear is the head, so the fused loss is called by name.
    hidden, head = model(ids[:-1]), model.head
    loss = F.linear_cross_entropy(hidden, head.weight, ids[1:], linear_bias=head.bias)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss at step {step}: {loss:.3f}")
