"""A cell of one's own learns the parity of bit strings, and keeps it on much longer ones."""

import torch
from torch import Tensor, nn

import nlm

BATCH, HIDDEN, STEPS, LONGEST = 128, 16, 600, 40


def flip_flop(z: tuple[Tensor, ...], state: tuple[Tensor, ...], sharpness: Tensor) -> tuple:
    """An LSTM whose forget gate runs from -1 to 1, so that a token can negate its memory."""
    (i, f, g, o), (_, c) = z, state
    c = f.tanh() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * torch.tanh(sharpness * c), c


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
cell = nlm.Cell(flip_flop, gates=4, states=2, initial=(0.0, 1.0), parameters={"sharpness": 1.0})
layer, head = nlm.Recurrent(cell, 1, HIDDEN, device=device), nn.Linear(HIDDEN, 1, device=device)
optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.02)


def logits_and_parities(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Of random strings. The model sees each whole, and answers once, from its last state."""
    bits = torch.randint(2, (int(lengths.max()), len(lengths)), device=device)
    bits *= torch.arange(len(bits), device=device)[:, None] < lengths
    _, (h, _) = layer(2.0 * bits[..., None] - 1, lengths=lengths)
    return head(h[0])[:, 0], (bits.sum(0) % 2).float()


for step in range(STEPS):
    lengths = torch.randint(1, LONGEST + 1, (BATCH,), device=device)
    loss = nn.functional.binary_cross_entropy_with_logits(*logits_and_parities(lengths))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
    if step % 100 == 0:
        print(f"loss at step {step}: {loss:.4f}")

with torch.no_grad():
    for length in (LONGEST, 256, 1024):
        logits, parities = logits_and_parities(torch.full((2000,), length, device=device))
        print(f"accuracy at length {length}: {((logits > 0) == parities).float().mean():.1%}")
