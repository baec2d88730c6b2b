"""The mixing ops' formulas, in the dtype of their arguments.

In float64 they are exact. In a narrower dtype they are what people write.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding as look_up
from torch.nn.functional import gelu, linear, silu

GATES = {"glu": "sigmoid", "bilinear": "identity", "reglu": "relu", "geglu": "gelu"}
GATES |= {"swiglu": "swish"}


def gated_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "swiglu"
) -> Tensor:
    def f(name: str, z: Tensor) -> Tensor:
        own = {"identity": torch.clone, "gelu": gelu, "swish": silu}
        return own[name](z) if name in own else getattr(z, name)()  # type: ignore[operator]

    z = linear(input, weight, bias)
    if activation not in GATES:
        return f(activation, z)
    value, gate = z.tensor_split(2, -1)
    return value * f(GATES[activation], gate)


def window_linear(
    ids: Tensor,
    embedding: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "tanh",
) -> Tensor:
    return gated_linear(look_up(ids, embedding).flatten(-2), weight, bias, activation)


def selective_scan(
    input: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    state: Tensor | None = None,
    resets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    h = input.new_zeros(len(input), *A.shape) if state is None else state
    outputs = []
    steps = zip(*(each.unbind(1) for each in (input, delta, B, C)), strict=True)
    for t, (x, step, b, c) in enumerate(steps):
        if resets is not None:
            h = h.masked_fill(resets[:, t, None, None], 0)
        h = (step[..., None] * A).exp() * h + (step * x)[..., None] * b[:, None]
        outputs.append((h * c[:, None]).sum(-1))
    y = torch.stack(outputs, 1)
    return y if D is None else y + D * input, h
