"""Cells from the literature, as their users would write them."""

import functools
import math

import torch
from torch.nn import functional as F

import nlm
from nlm.layers.traced import slstm


def ligru(z, state):
    return torch.lerp(z[1].relu(), state[0], z[0].sigmoid())


def gru(z, state):
    reset, update, from_input, from_state = z
    return torch.lerp(
        (from_input + reset.sigmoid() * from_state).tanh(), state[0], update.sigmoid()
    )


def lstm(z, state):
    (i, f, g, o), (_, c) = z, state
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def coupled(z, state):
    forget = z[0].sigmoid()
    c = forget * state[1] + (1 - forget) * z[1].tanh()
    return z[2].sigmoid() * c.tanh(), c


def peephole(z, state, to_i, to_f, to_o):
    (i, f, g, o), (_, c) = z, state
    c = torch.sigmoid(f + to_f * c) * c + torch.sigmoid(i + to_i * c) * g.tanh()
    return torch.sigmoid(o + to_o * c) * c.tanh(), c


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


def spiking(z, state, leak, decay):
    """Leaky integrate-and-fire, with a threshold that each spike raises."""
    spike, v, a = state
    v = leak.sigmoid() * v + z[0] - 0.5 * spike.detach()
    a = decay.sigmoid() * a + spike
    return Spike.apply(v - 0.5 - 0.2 * a), v, a


def dreamer(z, state, gain_reset, gain_new, gain_update):
    gain = torch.cat([gain_reset, gain_new, gain_update])
    reset, new, update = F.layer_norm(torch.cat(z, -1), gain.shape, gain).chunk(3, -1)
    return torch.lerp(state[0], torch.tanh(reset.sigmoid() * new), torch.sigmoid(update - 1))


def from_ones(z, state, power):
    """No state starts at zero, and a zero state or equal gates would give NaN."""
    h, c = state
    c = c + z[0].sigmoid() / z[0].std(-1, keepdim=True)
    return torch.tanh(z[1] + h * c.log() * power), c


DEFINITIONS = {
    "ligru": dict(function=ligru, gates=2),
    "gru": dict(function=gru, gates=3, separate_gates=1),
    "lstm": dict(function=lstm, gates=4, states=2),
    "coupled": dict(function=coupled, gates=3, states=2),
    "peephole": dict(
        function=peephole, gates=4, states=2, parameters={"to_i": 0.0, "to_f": 0.0, "to_o": 0.0}
    ),
    "slstm": dict(function=slstm, gates=4, states=4, initial=(0, 0, 0, -math.inf)),
    "spiking": dict(function=spiking, gates=1, states=3, parameters={"leak": 1.0, "decay": 2.0}),
    "dreamer": dict(
        function=dreamer,
        gates=3,
        parameters=dict.fromkeys(("gain_reset", "gain_new", "gain_update"), 1.0),
    ),
    "from-ones": dict(
        function=from_ones, gates=2, states=2, initial=(0.5, 1.0), parameters={"power": 0.5}
    ),
}


@functools.cache
def cell(name):
    return nlm.Cell(**DEFINITIONS[name])
