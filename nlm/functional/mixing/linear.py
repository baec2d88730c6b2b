"""Linear layers fused with their activation, and with an embedding before them."""

import math

from torch import Tensor

from nlm.fallback.mixing import linear as fallback
from nlm.functional.backends import takes_kernels
from nlm.functional.checks import ArgumentError, check_shape, check_values, common_dtype
from nlm.functional.head.arguments import check_ids, one_of
from nlm.functional.mixing.linear_ops import on_kernels
from nlm.functional.wiring import custom_op
from nlm.kernels.mixing.operands import ACTIVATIONS, projections


def gated_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str = "swiglu"
) -> Tensor:
    """An activation of `input @ weight.T + bias`, for an `input` of (..., D). It gives (..., H).

    "glu", "bilinear", "reglu", "geglu" and "swiglu" give value * f(gate), where f is the sigmoid,
    nothing, ReLU, GELU and Swish. Their `weight` is (2H, D), with the values' rows first.
    "relu", "gelu", "swish", "tanh", "sigmoid" and "identity" have no gate, and a `weight` of
    (H, D). The result is in the operands' dtype or autocast's.

    >>> gated_linear(torch.tensor([3.0, 2.0]), torch.eye(2), activation="reglu")
    tensor([6.])
    """
    dtype = common_dtype(("input", "weight", "bias"), (input, weight, bias))
    if input.dim() == 0:
        raise ArgumentError("input has shape (), and needs (..., D)")
    *shape, D = input.shape
    H = _checked_width(weight, bias, activation, D, "input")
    x = input.to(dtype).reshape(math.prod(shape), D)
    run = on_kernels if takes_kernels(x, dtype) else fallback.activated_matmul
    return run(x, None, weight.to(dtype), bias, activation).view(*shape, H)


def window_linear(
    ids: Tensor,
    embedding: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "tanh",
) -> Tensor:
    """`gated_linear(embedding[ids].flatten(-2), weight, bias)`, without that concatenation.

    `ids` is (..., K), such as `text.unfold(-1, K, 1)`, and `embedding` is (V, D). `weight` is
    (H, K·D), or (2H, K·D) for a gated activation. It gives (..., H).

    >>> windows = torch.tensor([0, 1, 2, 1]).unfold(-1, 2, 1)
    >>> table, weight = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[10.0, 1.0]])
    >>> window_linear(windows, table, weight, activation="identity").flatten()
    tensor([12., 23., 32.])
    """
    dtype = common_dtype(("embedding", "weight", "bias"), (embedding, weight, bias))
    check_ids("ids", ids, embedding)
    if ids.dim() == 0:
        raise ArgumentError("ids has shape (), and needs (..., K)")
    if embedding.dim() != 2:
        raise ArgumentError(f"embedding has shape {tuple(embedding.shape)}, and needs (V, D)")
    (*shape, K), (V, D) = ids.shape, embedding.shape
    H = _checked_width(weight, bias, activation, K * D, "ids and embedding")
    windows = checked_windows(ids.reshape(math.prod(shape), K), V)
    run = on_kernels if takes_kernels(embedding, dtype) else fallback.activated_matmul
    return run(embedding, windows, weight.to(dtype), bias, activation).view(*shape, H)


@custom_op(lambda ids, V: ids.new_empty(ids.shape).long())
def checked_windows(ids: Tensor, V: int) -> Tensor:
    """A contiguous copy in int64."""
    ids = ids.new_empty(ids.shape).long().copy_(ids)
    check_values("ids", ids, (ids >= 0) & (ids < V), f"needs ids from 0 to {V - 1}", IndexError)
    return ids


def _checked_width(
    weight: Tensor, bias: Tensor | None, activation: str, features: int, because: str
) -> int:
    count = projections(one_of("activation", activation, ACTIVATIONS))
    if weight.dim() != 2 or weight.shape[1] != features or weight.shape[0] % count:
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}, and needs ({'2H' if count > 1 else 'H'}, "
            f"{features}) to match {because}, with {activation}"
        )
    if bias is not None:
        check_shape("bias", bias, weight.shape[:1], "weight")
    return weight.shape[0] // count
