"""Each cell and its derivative, as device functions of float32 blocks.

    state' = forward(z, state, own)
    dz, d_state, d_unit = backward(z, state, d_state', own)

All but `own` are tuples of blocks. z holds the pre-activations that `operands.CellSpec` describes,
and a state is h and then the cell states. h's gradient leaves out what reaches it through the
recurrent weight. `own` is a normalised LSTM's `Norm`, a traced cell's `Units`, or None. d_unit has
the gradient of each of a traced cell's parameters, not yet summed over rows.
"""

import linecache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.arithmetic import sigmoid, tanh
from nlm.kernels.recurrent.norm import Norm, normalised, normalised_backward
from nlm.kernels.recurrent.operands import TRACED_SOURCES


class Units(NamedTuple):
    """What a traced cell knows of its block's columns."""

    parameters: Any  # a tuple of (1, COLUMNS)
    col_mask: Any


@triton.jit
def _tanh_slope(y: tl.tensor) -> tl.tensor:
    return (1.0 - y) * (1.0 + y)


@triton.jit
def _tanh(z: tl.tuple, state: tl.tuple, own: None) -> tuple:
    return (tanh(z[0]),)


@triton.jit
def _tanh_backward(z: tl.tuple, state: tl.tuple, d_new: tl.tuple, own: None) -> tuple:
    return (d_new[0] * _tanh_slope(tanh(z[0])),), (0.0,), ()


@triton.jit
def _relu(z: tl.tuple, state: tl.tuple, own: None) -> tuple:
    return (tl.where(z[0] < 0.0, 0.0, z[0]),)  # tl.maximum would turn a NaN into 0


@triton.jit
def _relu_backward(z: tl.tuple, state: tl.tuple, d_new: tl.tuple, own: None) -> tuple:
    return (tl.where(z[0] <= 0.0, 0.0, d_new[0]),), (0.0,), ()


@triton.jit
def _sigmoid(z: tl.tuple, state: tl.tuple, own: None) -> tuple:
    return (sigmoid(z[0]),)


@triton.jit
def _sigmoid_backward(z: tl.tuple, state: tl.tuple, d_new: tl.tuple, own: None) -> tuple:
    y = sigmoid(z[0])
    return (d_new[0] * y * (1.0 - y),), (0.0,), ()


@triton.jit
def _gru(z: tl.tuple, state: tl.tuple, own: None) -> tuple:
    new = tanh(z[2] + sigmoid(z[0]) * z[3])
    return (new + sigmoid(z[1]) * (state[0] - new),)


@triton.jit
def _gru_backward(z: tl.tuple, state: tl.tuple, d_new: tl.tuple, own: None) -> tuple:
    h, dh = state[0], d_new[0]
    reset, update = sigmoid(z[0]), sigmoid(z[1])
    new = tanh(z[2] + reset * z[3])
    d_inner = dh * (1.0 - update) * _tanh_slope(new)
    d_reset = d_inner * z[3] * reset * (1.0 - reset)
    d_update = dh * (h - new) * update * (1.0 - update)
    return (d_reset, d_update, d_inner, d_inner * reset), (dh * update,), ()


@triton.jit
def _lstm(z: tl.tuple, state: tl.tuple, norm: Norm | None) -> tuple:
    c = sigmoid(z[1]) * state[1] + sigmoid(z[0]) * tanh(z[2])
    return sigmoid(z[3]) * tanh(normalised(c, norm)), c


@triton.jit
def _lstm_backward(z: tl.tuple, state: tl.tuple, d_new: tl.tuple, norm: Norm | None) -> tuple:
    c, dh, dc = state[1], d_new[0], d_new[1]
    i, f, g, o = sigmoid(z[0]), sigmoid(z[1]), tanh(z[2]), sigmoid(z[3])
    new = f * c + i * g
    y = tanh(normalised(new, norm))
    dc += normalised_backward(dh * o * _tanh_slope(y), new, norm)
    d_i, d_f = dc * g * i * (1.0 - i), dc * c * f * (1.0 - f)
    return (d_i, d_f, dc * i * _tanh_slope(g), dh * y * o * (1.0 - o)), (0.0, dc * f), ()


class DeviceFunctions(NamedTuple):
    forward: Any
    backward: Any


class _Table(dict[str, DeviceFunctions]):
    def __missing__(self, cell: str) -> DeviceFunctions:
        """Load a traced cell. Triton reads a function's text, which `linecache` can hold."""
        source, path = TRACED_SOURCES[cell], f"<{cell}>"
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        module = {"__name__": cell}
        exec(compile(source, path, "exec"), module)
        return self.setdefault(cell, DeviceFunctions(module["forward"], module["backward"]))


FUNCTIONS = _Table(
    tanh=DeviceFunctions(_tanh, _tanh_backward),
    relu=DeviceFunctions(_relu, _relu_backward),
    sigmoid=DeviceFunctions(_sigmoid, _sigmoid_backward),
    gru=DeviceFunctions(_gru, _gru_backward),
    lstm=DeviceFunctions(_lstm, _lstm_backward),
)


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
def select(mask: tl.tensor, left: tl.tuple, right: tl.tuple) -> tuple:
    result = ()
    for i in tl.static_range(len(left)):
        result += (tl.where(mask, left[i], right[i]),)
    return result


@triton.jit
def carried_or_initial(carried: tl.tensor, c: tl.tuple, CELL: tl.constexpr) -> tuple:
    """The cell states, back at their initial values in rows that are not `carried`."""
    result = ()
    for i in tl.static_range(len(c)):
        result += (tl.where(carried, c[i], CELL.initial[1 + i]),)
    return result


@triton.jit
def as_saved(z: tl.tuple, DTYPE: tl.constexpr, CELL: tl.constexpr) -> tuple:
    if CELL.sensitive:
        z = [block.to(DTYPE).to(tl.float32) for block in z]
    return z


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
