"""Each activation and its slope, and the kernel that takes a gradient back through one."""

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, sigmoid, tanh
from nlm.kernels.mixing.operands import GATED
from nlm.kernels.runtime.launch import cdiv, launch

ROWS, COLUMNS = 8, 128


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def activate(z: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F == "relu":
        z = tl.where(z < 0.0, 0.0, z)  # keeps a NaN
    elif F == "gelu":
        z = z * _normal_cdf(z)
    elif F == "swish":
        z = z * sigmoid(z)
    elif F == "tanh":
        z = tanh(z)
    elif F == "sigmoid":
        z = sigmoid(z)
    return z


@triton.jit
def _activation_backward(z: tl.tensor, g: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """g f'(z). A product of two sigmoids keeps the slope where 1 - f² would cancel."""
    if F == "relu":
        g = tl.where(z <= 0.0, 0.0, g)
    elif F == "gelu":
        g *= _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif F == "swish":
        g *= sigmoid(z) * (1.0 + z * sigmoid(-z))
    elif F == "tanh":
        g *= 4.0 * sigmoid(2.0 * z) * sigmoid(-2.0 * z)
    elif F == "sigmoid":
        g *= sigmoid(z) * sigmoid(-z)
    return g


@triton.jit(do_not_specialize=["N"])
def nlm_activation_gradient(
    z: tl.tensor, upstream: tl.tensor, out: tl.tensor, N: tl.tensor, g_row: tl.tensor,
    g_step: tl.tensor, H: tl.constexpr, F: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of z. A program owns ROWS x COLUMNS outputs, so both halves of a gated z."""
    n = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    j = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    inside = (n < N) & (j < H)
    g = tl.load(upstream + n * g_row + j * g_step, inside).to(tl.float32)
    place = n * (2 * H if GATED else H) + j
    value = tl.load(z + place, inside).to(tl.float32)
    if GATED:
        gate = tl.load(z + place + H, inside).to(tl.float32)
        tl.debug_barrier()  # `out` may be `z`, and a small tile's values are held by many warps
        tl.store(out + place, g * activate(gate, F), inside)
        tl.store(out + place + H, _activation_backward(gate, g * value, F), inside)
    else:
        tl.debug_barrier()
        tl.store(out + place, _activation_backward(value, g, F), inside)


def activation_gradient(z: Tensor, upstream: Tensor, activation: str, out: Tensor) -> None:
    """`z` and `out` are contiguous, and may be the same."""
    N, H = upstream.shape
    launch(
        nlm_activation_gradient, (cdiv(N, ROWS), cdiv(H, COLUMNS)), z.device,
        z, upstream, out, N, *upstream.stride(),
        H, GATED.get(activation, activation), activation in GATED, ROWS, COLUMNS,
    )  # fmt: skip
