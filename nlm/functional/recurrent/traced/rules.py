"""Each ATen op that a cell may use, written with a few primitives.

A rule has its op's name and arguments, with a `Symbol` for each tensor. A reduction may leave its
axes in. An op that autograd derives from others needs no rule for its backward pass.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from nlm.functional.recurrent.traced.program import (
    MAXIMUM,
    MINIMUM,
    SIGMOID,
    TANH,
    WHERE,
    Untraceable,
)
from nlm.functional.recurrent.traced.symbols import Symbol, apply

Dims = list[int] | None


def _primitive(template: str) -> Callable[..., Symbol]:
    return functools.partial(apply, template)


where, maximum, minimum, sigmoid, tanh = map(_primitive, (WHERE, MAXIMUM, MINIMUM, SIGMOID, TANH))
OF_TRITON = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "floor", "ceil", "erf", "sin", "cos")
RULES: dict[str, Callable[..., Any]] = {f: _primitive(f"tl.{f}({{0}})") for f in OF_TRITON}
exp, exp2, log, log2, sqrt, rsqrt, floor, ceil, erf, _, _ = RULES.values()
expm1, finite_log1p = _primitive("expm1({0})"), _primitive("log1p({0})")


def _times(factor: Any, x: Any) -> Any:
    return x if factor == 1 else factor * x


def _sign(x: Symbol) -> Symbol:
    return (x > 0) - (x < 0)


def trunc(x: Symbol) -> Symbol:
    return where(x < 0, ceil(x), floor(x))


def _is_odd(x: Symbol) -> Symbol:
    return floor(x * 0.5) * 2 != x


def _round(x: Symbol) -> Symbol:
    """Halves go to the even side."""
    below = floor(x)
    return below + where(x - below == 0.5, _is_odd(below), x - below > 0.5)


def _pow(x: Any, y: Any) -> Symbol:
    if isinstance(y, Symbol):
        x = x if isinstance(x, Symbol) else y.filled(x)
        size = exp2(y * log2(abs(x)))
        of_negative = where(floor(y) == y, where(_is_odd(y), -size, size), math.nan)
        return where((y == 0) | (x == 1), 1, where(x < 0, of_negative, size))
    if abs(y) == 0.5:
        return sqrt(x) if y > 0 else rsqrt(x)
    if abs(y) not in range(1, 9):
        return _pow(x, x.filled(y))
    product = functools.reduce(operator.mul, [x] * int(abs(y)))
    return product if y > 0 else 1 / product


def _clamp(x: Symbol, low: Any = None, high: Any = None) -> Symbol:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _lerp(start: Symbol, end: Symbol, weight: Any) -> Symbol:
    """From the nearer end, so that a weight of 1 gives `end` exactly."""
    weight = weight if isinstance(weight, Symbol) else start.filled(weight)
    near = abs(weight) < 0.5
    return where(near, start, end) + where(near, weight, weight - 1) * (end - start)


def _logaddexp(a: Symbol, b: Any) -> Symbol:
    gap = where(a == b, 0, abs(a - b))  # infinities of one sign have no difference
    return maximum(a, b) + finite_log1p(exp(-gap))


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    scaled = _times(beta, x)
    return where(scaled > threshold, x, _times(1 / beta, _logaddexp(scaled, 0)))


def _gelu_gate(x: Symbol, approximate: str = "none") -> tuple[Symbol, Symbol]:
    """What multiplies x, and its slope."""
    if approximate == "none":
        return 0.5 + 0.5 * erf(x * 0.5**0.5), exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    scale, cubic = (8 / math.pi) ** 0.5, 0.044715
    gate = sigmoid(scale * x * (1 + cubic * x * x))
    return gate, gate * (1 - gate) * scale * (1 + 3 * cubic * x * x)


def _gelu_backward(g: Symbol, x: Symbol, approximate: str = "none") -> Symbol:
    gate, slope = _gelu_gate(x, approximate)
    return g * (gate + x * slope)


def _elu(x: Symbol, alpha: float = 1, scale: float = 1, inner: float = 1) -> Symbol:
    return _times(scale, where(x > 0, x, _times(alpha, expm1(_times(inner, x)))))


def _elu_backward(
    g: Symbol, alpha: float, scale: float, inner: float, is_result: bool, x: Symbol
) -> Symbol:
    below = x + alpha * scale if is_result else alpha * scale * exp(_times(inner, x))
    return g * where(x > 0, scale, _times(inner, below))


def _mish_backward(g: Symbol, x: Symbol) -> Symbol:
    gate = tanh(_softplus(x))
    return g * (gate + x * sigmoid(x) * (1 - gate) * (1 + gate))


def _index_put(x: Symbol, indices: list[Any], value: Symbol, accumulate: bool = False) -> Symbol:
    """`x[mask] = number`, with which many surrogate gradients are written."""
    mask = indices[0]
    by_mask = mask is not None and mask.is_bool and mask.tags.shape == x.tags.shape
    if accumulate or not by_mask or value.tags.dim() > 0:
        raise Untraceable("has a rule only for `x[mask] = number`; use torch.where")
    return where(mask, value, x)


def _amax(x: Symbol, dims: Dims = None, keepdim: bool = False) -> Symbol:
    return x.max(dims) + where(x != x, x, 0).sum(dims)  # the sum brings back a NaN


def _var_mean(
    x: Symbol, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Symbol, Symbol]:
    mean, freedom = x.mean(dims), x.count(dims) - (1 if correction is None else correction)
    return ((x - mean) * (x - mean)).sum(dims) / max(freedom, 0), mean


def _norm(x: Symbol, order: float = 2, dims: Dims = None, keepdim: bool = False) -> Symbol:
    if order not in (1, 2):
        raise Untraceable("has a rule only for the orders 1 and 2")
    return sqrt((x * x).sum(dims)) if order == 2 else abs(x).sum(dims)


def _layer_norm(x: Symbol, shape: list[int], gain: Any, shift: Any, epsilon: float) -> tuple:
    variance, mean = _var_mean(x, list(range(-len(shape), 0)), correction=0)
    factor = rsqrt(variance + epsilon)
    y = (x - mean) * factor
    y = y if gain is None else y * gain
    return y if shift is None else y + shift, mean, factor


def _layer_norm_backward(
    g: Symbol, x: Symbol, shape: list[int], mean: Symbol, factor: Symbol, gain: Any, shift: Any,
    wanted: list[bool],
) -> tuple:  # fmt: skip
    inner, outer = list(range(-len(shape), 0)), list(range(x.tags.dim() - len(shape)))
    unit, pull = (x - mean) * factor, g if gain is None else g * gain
    dx = (pull - pull.mean(inner) - unit * (pull * unit).mean(inner)) * factor
    shares = zip((g * unit, g), wanted[1:], strict=True)
    return dx, *(share.sum(outer) if want and outer else share for share, want in shares)


def _softmax(x: Symbol, dim: int, half_to_float: bool) -> Symbol:
    mass = exp(x - x.max([dim]))
    return mass / mass.sum([dim])


RULES |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
RULES |= {
    "add": lambda a, b, alpha=1: a + _times(alpha, b),
    "sub": lambda a, b, alpha=1: a - _times(alpha, b),
    "rsub": lambda a, b, alpha=1: b - _times(alpha, a),
    "mul": operator.mul,
    "div": lambda a, b: a / b,
    "neg": operator.neg,
    "abs": operator.abs,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, value=1: x + _times(value, a) * b,
    "addcdiv": lambda x, a, b, value=1: x + _times(value, a) / b,
    "lerp": _lerp,
    "pow": _pow,
    "expm1": expm1,
    "log1p": lambda x: where(x == math.inf, x, finite_log1p(x)),
    "logaddexp": _logaddexp,
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "sign": _sign,
    "sgn": _sign,
    "trunc": trunc,
    "round": _round,
    # Choices
    "isnan": lambda x: x != x,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "index_put": _index_put,
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, x > 0),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    # Activations
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "tanh": tanh,
    "tanh_backward": lambda g, y: g * ((1 - y) * (1 + y)),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: where(x > 0, g, g * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where(abs(x) < 3, g / 6, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "log_sigmoid_forward": lambda x: (minimum(x, 0) - finite_log1p(exp(-abs(x))), None),
    "log_sigmoid_backward": lambda g, x, buffer: g * sigmoid(-x),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: where(
        _times(beta, x) > threshold, g, g * sigmoid(_times(beta, x))
    ),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "mish": lambda x: x * tanh(_softplus(x)),
    "mish_backward": _mish_backward,
    # Reductions
    "sum": lambda x, dims=None, keepdim=False: x.sum(dims),
    "mean": lambda x, dims=None, keepdim=False: x.mean(dims),
    "amax": _amax,
    "amin": lambda x, dims=None, keepdim=False: -_amax(-x, dims),
    "var_mean": _var_mean,
    "var": lambda *args, **options: _var_mean(*args, **options)[0],
    "std": lambda *args, **options: sqrt(_var_mean(*args, **options)[0]),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, y, dim, dtype: y * (g - (g * y).sum([dim])),
    # The tracer casts and broadcasts every result.
    "_to_copy": lambda x: x,
    "copy": lambda old, new, non_blocking=False: new,
    "fill": lambda old, value: value,
    **dict.fromkeys(
        ("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"), lambda *_: 0
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("empty", "empty_like", "new_empty"), lambda *_: math.nan),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *args: args[-1]),
}
# On booleans, the only operands that the tracer lets them have.
RULES |= {f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("and", "or", "xor", "not")}

# These only move elements about, and run on the tags.
COPIES = {"clone", "lift_fresh_copy", "cat", "stack", "repeat", "slice_backward", "select_backward"}
ALIASES = {"detach", "alias"}
RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
VIEWS = {"expand", "permute", "transpose", "t", "slice", "select", "unbind", "split"}
VIEWS |= {"split_with_sizes", *RESHAPES}
