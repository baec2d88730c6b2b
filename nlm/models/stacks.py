"""Stacks of residual blocks: Mamba and the Transformer."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from nlm.kernels.mixing.operands import projections
from nlm.layers.mixing import GatedLinear, SelectiveScan
from nlm.models.architecture import Architecture
from nlm.models.composition import Composition, State, with_history


class MambaBlock(nn.Module):
    """Gu and Dao's block. It remembers its convolution's last inputs, and its scan's state."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        inner, self.window = 2 * a.hidden, a.window
        self.norm, self.widen = (
            nn.LayerNorm(a.hidden, bias=a.bias),
            nn.Linear(a.hidden, 2 * inner, a.bias),
        )
        self.convolution = nn.Conv1d(inner, inner, a.window, groups=inner, bias=a.bias)
        self.scan, self.narrow = SelectiveScan(inner), nn.Linear(inner, a.hidden, a.bias)
        self.dropout = nn.Dropout(a.dropout)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        history, h = state or (None, None)
        value, gate = self.widen(self.norm(x)).chunk(2, -1)
        seen, history = with_history(value, history, self.window - 1)
        y, h = self.scan(silu(self.convolution(seen.mT)).mT.contiguous(), h)
        return x + self.dropout(self.narrow(y * silu(gate))), [history, h]


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary positions, under which attention depends on distances alone."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * 1e4 ** -(torch.arange(half, device=x.device) / half)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class TransformerBlock(nn.Module):
    """Attention over the last `window` tokens, whose keys and values it remembers, and an MLP."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        H, f = a.hidden, a.activation or "gelu"
        self.heads, self.window, self.dropout = a.heads, a.window, nn.Dropout(a.dropout)
        self.norm, self.widen = nn.LayerNorm(H, bias=a.bias), nn.Linear(H, 3 * H, a.bias)
        self.narrow = nn.Linear(H, H, a.bias)
        inner = 8 * H // (1 + projections(f))  # as many parameters with a gate as without
        self.mlp = nn.Sequential(
            nn.LayerNorm(H, bias=a.bias),
            GatedLinear(H, inner, a.bias, activation=f),
            nn.Linear(inner, H, a.bias),
        )

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        parts = self.widen(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = parts.permute(2, 0, 3, 1, 4)
        if state:
            k, v = (
                torch.cat([old.to(q.dtype), new], 2) for old, new in zip(state, (k, v), strict=True)
            )
        keys = torch.arange(k.shape[2], device=x.device)
        queries, mask = keys[len(keys) - x.shape[1] :], None
        if state or len(keys) > self.window:
            distance = queries[:, None] - keys
            mask = (distance >= 0) & (distance < self.window)
        attended = scaled_dot_product_attention(
            _rotated(q, queries), _rotated(k, keys), v, mask, is_causal=mask is None
        )
        x = x + self.dropout(self.narrow(attended.transpose(1, 2).flatten(2)))
        first = max(len(keys) - self.window + 1, 0)
        return x + self.dropout(self.mlp(x)), [k[:, :, first:], v[:, :, first:]]


class Stack(Composition):
    def __init__(self, a: Architecture) -> None:
        super().__init__()
        block = MambaBlock if a.model == "mamba" else TransformerBlock
        self.width, self.dropout = a.hidden, nn.Dropout(a.dropout)
        self.enter = nn.Identity() if a.features == a.hidden else nn.Linear(a.features, a.hidden)
        self.blocks = nn.ModuleList(block(a) for _ in range(a.layers))
        self.norm = nn.LayerNorm(a.hidden, bias=a.bias)

    def forward(self, ids: Tensor, embedding: nn.Embedding, state: State) -> tuple[Tensor, State]:
        x, remembered = self.enter(self.dropout(embedding(ids))), []
        for n, block in enumerate(self.blocks):
            x, own = block(x, state[2 * n : 2 * n + 2])
            remembered += own
        return self.norm(x), remembered
