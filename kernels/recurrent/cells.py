"""Each cell and its derivative, as device functions of float32 blocks.

    without memory   h' = forward(z, h)                dz, dh = backward(z, h, dh')
    with memory      h', c' = forward(z, c, norm)      dz, dc = backward(z, c, dh', dc', norm)

z and dz are tuples of the pre-activations that `operands.Cell` describes. dh leaves out what
reaches h through the recurrent weight.
"""

from typing import Any

import triton
import triton.language as tl

from nlm.kernels.arithmetic import sigmoid, tanh
from nlm.kernels.recurrent.norm import Norm, normalised, normalised_backward


@triton.jit
def _tanh_slope(y: tl.tensor) -> tl.tensor:
    return (1.0 - y) * (1.0 + y)


@triton.jit
def _tanh(z: tl.tuple, h: tl.tensor) -> tl.tensor:
    return tanh(z[0])


@triton.jit
def _tanh_backward(z: tl.tuple, h: tl.tensor, dh: tl.tensor) -> tuple:
    return (dh * _tanh_slope(tanh(z[0])),), 0.0


@triton.jit
def _relu(z: tl.tuple, h: tl.tensor) -> tl.tensor:
    return tl.where(z[0] < 0.0, 0.0, z[0])  # tl.maximum would turn a NaN into 0


@triton.jit
def _relu_backward(z: tl.tuple, h: tl.tensor, dh: tl.tensor) -> tuple:
    return (tl.where(z[0] <= 0.0, 0.0, dh),), 0.0


@triton.jit
def _sigmoid(z: tl.tuple, h: tl.tensor) -> tl.tensor:
    return sigmoid(z[0])


@triton.jit
def _sigmoid_backward(z: tl.tuple, h: tl.tensor, dh: tl.tensor) -> tuple:
    y = sigmoid(z[0])
    return (dh * y * (1.0 - y),), 0.0


@triton.jit
def _gru(z: tl.tuple, h: tl.tensor) -> tl.tensor:
    new = tanh(z[2] + sigmoid(z[0]) * z[3])
    return new + sigmoid(z[1]) * (h - new)


@triton.jit
def _gru_backward(z: tl.tuple, h: tl.tensor, dh: tl.tensor) -> tuple:
    reset, update = sigmoid(z[0]), sigmoid(z[1])
    new = tanh(z[2] + reset * z[3])
    d_new = dh * (1.0 - update) * _tanh_slope(new)
    d_reset = d_new * z[3] * reset * (1.0 - reset)
    d_update = dh * (h - new) * update * (1.0 - update)
    return (d_reset, d_update, d_new, d_new * reset), dh * update


@triton.jit
def _lstm(z: tl.tuple, c: tl.tensor, norm: Norm | None) -> tuple:
    c = sigmoid(z[1]) * c + sigmoid(z[0]) * tanh(z[2])
    return sigmoid(z[3]) * tanh(normalised(c, norm)), c


@triton.jit
def _lstm_backward(
    z: tl.tuple, c: tl.tensor, dh: tl.tensor, dc: tl.tensor, norm: Norm | None
) -> tuple:
    i, f, g, o = sigmoid(z[0]), sigmoid(z[1]), tanh(z[2]), sigmoid(z[3])
    new = f * c + i * g
    y = tanh(normalised(new, norm))
    dc += normalised_backward(dh * o * _tanh_slope(y), new, norm)
    d_i, d_f = dc * g * i * (1.0 - i), dc * c * f * (1.0 - f)
    return (d_i, d_f, dc * i * _tanh_slope(g), dh * y * o * (1.0 - o)), dc * f


FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "tanh": (_tanh, _tanh_backward),
    "relu": (_relu, _relu_backward),
    "sigmoid": (_sigmoid, _sigmoid_backward),
    "gru": (_gru, _gru_backward),
    "lstm": (_lstm, _lstm_backward),
}


@triton.jit
def plus(left: tl.tuple, right: tl.tuple) -> tuple:
    result = ()
    for i in tl.static_range(len(left)):
        result += (left[i] + right[i],)
    return result


@triton.jit
def times(left: tl.tuple, right: tl.tuple) -> tuple:
    result = ()
    for i in tl.static_range(len(left)):
        result += (left[i] * right[i],)
    return result


@triton.jit
def preactivations(from_input: tl.tuple, from_state: tl.tuple, CELL: tl.constexpr) -> tuple:
    """A cell's pre-activations, from the input's and the state's matmuls."""
    sums, separate_gates = (), ()
    for gate in tl.static_range(tl.constexpr(CELL.gates)):
        if gate < CELL.gates - CELL.separate_gates:
            sums += (from_input[gate] + from_state[gate],)
        else:
            sums += (from_input[gate],)
            separate_gates += (from_state[gate],)
    return sums + separate_gates


@triton.jit
def hidden_part(preacts: tl.tuple, CELL: tl.constexpr) -> tuple:
    """For each gate, the pre-activation that the state's matmul went into."""
    result = ()
    for gate in tl.static_range(tl.constexpr(CELL.gates)):
        result += (
            preacts[gate + CELL.separate_gates * (gate >= CELL.gates - CELL.separate_gates)],
        )
    return result
