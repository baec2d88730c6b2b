"""A small GPT with its own loss. One line fuses that loss, and the model's code stays as it is.

python examples/convert_gpt.py [--plain]
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nlm

V, D, T = 32_000, 64, 64


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(V, D), nn.Embedding(T, D)
        block = nn.TransformerEncoderLayer(D, 4, 4 * D, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(D), enable_nested_tensor=False)
        self.lm_head = nn.Linear(D, V, bias=False)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(T, ids.device)
        hidden = self.blocks(self.tokens(ids) + self.positions.weight, mask, is_causal=True)
        logits = self.lm_head(hidden)[:, :-1]
        return logits, F.cross_entropy(logits.reshape(-1, V), ids[:, 1:].reshape(-1))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, ids = GPT().to(device), torch.randint(V, (8, T), device=device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

if "--plain" not in sys.argv:
    nlm.convert(model, head="lm_head", strict=True)

for step in range(5):
    logits, loss = model(ids)
    accuracy = (logits.argmax(-1) == ids[:, 1:]).float().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss at step {step}: {loss:.3f}, accuracy {accuracy:.2f}")
