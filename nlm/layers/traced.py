"""Recurrent layers of a cell that is written in plain PyTorch."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from nlm.functional.checks import ArgumentError, ArgumentTypeError
from nlm.functional.recurrent.stack import NAMES, Stack
from nlm.kernels.recurrent.operands import CellSpec
from nlm.layers.recurrent import RecurrentBase


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} is {value!r}, and must be a whole number from {least} up")
    return int(value)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ArgumentTypeError(f"{name} is {value!r}, and must be a number")
    return float(value)


class Cell:
    """One step of a recurrence, as a PyTorch function that `Recurrent` runs in its kernels.

    `function(z, state, **parameters)` gives the next state. `z` has a tensor for each gate:
    its part of `x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh`. The first state is h,
    which is the output. The function may use elementwise ops, reductions over the units, and an
    `autograd.Function` of those. Numbers that it reads from outside keep the values that they
    have when the cell is made.

    Args:
        function: The step. To be pickled, it must be importable.
        gates: How many tensors `z` has.
        states: How many the state has, h included.
        initial: Each state's value at the start and after a reset. By default, zeros.
        parameters: The name and the first value of each parameter that has a value for every unit.
        separate_gates: For this many gates, the last, `z` has the input's term alone. The terms
            of h then follow as further tensors, as a GRU's new gate needs.

    Shape:
        Each of `z`, `state` and the results (B, H); each parameter (H,).

    Raises:
        ValueError: The function cannot be traced. The message names the op and its line.

    Example:
        >>> def leaky(z, state, rate):
        ...     return torch.lerp(state[0], z[0].tanh(), rate.sigmoid())
        >>> cell = Cell(leaky, gates=1, parameters={"rate": 0.0})
        >>> "sigmoid(own.parameters[0])" in cell.source()
        True
    """

    def __init__(
        self,
        function: Callable[..., Tensor | Sequence[Tensor]],
        gates: int,
        states: int = 1,
        *,
        initial: Sequence[float] | None = None,
        parameters: Mapping[str, float] | None = None,
        separate_gates: int = 0,
    ) -> None:
        from nlm.functional.recurrent.traced.tracer import Tracer  # it loads the compiler

        if not callable(function):
            raise ArgumentTypeError(f"function is {function!r}, and must be callable")
        gates, states = _whole("gates", gates, 1), _whole("states", states, 1)
        if _whole("separate_gates", separate_gates, 0) > gates:
            raise ArgumentError(f"separate_gates is {separate_gates}, and there are {gates} gates")
        initial = (0.0,) * states if initial is None else initial
        if not isinstance(initial, Sequence) or len(initial) != states:
            raise ArgumentError(f"initial is {initial!r}, and needs {states} numbers, as states")
        initial = tuple(_number(f"initial[{i}]", value) for i, value in enumerate(initial))
        if math.isinf(initial[0]):
            raise ArgumentError(f"initial[0] is {initial[0]}, and h must be finite")
        if not isinstance(parameters := parameters or {}, Mapping):
            raise ArgumentTypeError(f"parameters is {parameters!r}, and must map names to numbers")
        for name in parameters:
            if not (isinstance(name, str) and name.isidentifier()) or name.startswith(NAMES):
                raise ArgumentError(
                    f"a parameter is called {name!r}, and needs an identifier that starts with "
                    f"none of {NAMES}"
                )
        self._parameters_at_first = {
            n: _number(f"parameters[{n!r}]", v) for n, v in parameters.items()
        }
        self._function = function
        spec = CellSpec(
            gates, int(separate_gates), initial, traced=True, unit_parameters=len(parameters)
        )
        self._tracer = Tracer(function, spec, tuple(parameters))

    def source(self, hidden_size: int = 128) -> str:
        """The Triton of the step and of its derivative, in a layer of that size."""
        return self._tracer.trace(_whole("hidden_size", hidden_size, 1)).source

    def __repr__(self) -> str:
        spec = self._tracer.spec
        return f"Cell({self._tracer.label}, gates={spec.gates}, states={len(spec.initial)})"

    def __deepcopy__(self, memo: dict) -> "Cell":
        return self  # it never changes, and a new one would read outside numbers again

    def __getstate__(self) -> dict[str, Any]:
        spec = self._tracer.spec
        arguments = dict(
            function=self._function, gates=spec.gates, states=len(spec.initial),
            initial=spec.initial, parameters=self._parameters_at_first,
            separate_gates=spec.separate_gates,
        )  # fmt: skip
        return {"arguments": arguments, "constants": self._tracer.constants}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cell.__init__(self, **state["arguments"])
        then, now = state["constants"], self._tracer.constants
        if then != now:
            warnings.warn(
                f"{self!r} has changed since it was saved: it had the numbers "
                f"{sorted(then - now)}, and now has {sorted(now - then)}",
                stacklevel=2,
            )


class Recurrent(RecurrentBase):
    """Layers of a `Cell`, with the arguments, kernels and parameter names of `LSTM`.

    `layer(input, hx, lengths, resets)` is as for `LSTM`. `hx` has a tensor for each of the cell's
    states, and is that tensor itself if there is one. All but h may be float32 in a 16-bit layer.
    A cell's own parameter `p` is called `p_l0`, `p_l0_reverse` and so on.

    Args:
        cell: The step.
        input_size: D.
        hidden_size: H.
        num_layers: Layers, each of which reads the one before.
        bias: Whether there are `bias_ih` and `bias_hh`.
        batch_first: Whether the input and output are (B, T, ...).
        dropout: The rate on the output of every layer but the last.
        bidirectional: Whether each layer also runs backwards.
        device: Of the parameters.
        dtype: Of the parameters.
        heads: Blocks on the diagonal of each gate's recurrent weight. A unit then sees only the h
            of its own head, and `weight_hh` holds only the blocks: (gates · H, H / heads).
        weight_dropout: The rate on the recurrent weights' entries.

    Returns:
        The output, which is the last layer's h at every step, and the final state.

    Shape:
        input (T, B, D), each state (layers · directions, B, H); output (T, B, directions · H).

    Raises:
        ValueError: `heads` does not divide `hidden_size`.

    Example:
        >>> def peephole(z, state, to_o):
        ...     (i, f, g, o), (h, c) = z, state
        ...     c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        ...     return torch.sigmoid(o + to_o * c) * c.tanh(), c
        >>> layer = Recurrent(Cell(peephole, gates=4, states=2, parameters={"to_o": 0.0}), 8, 32)
        >>> output, (h, c) = layer(torch.randn(10, 4, 8))
        >>> output.shape, layer.to_o_l0.shape
        (torch.Size([10, 4, 32]), torch.Size([32]))
    """

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        weight_dropout: float = 0.0,
    ) -> None:
        if not isinstance(cell, Cell):
            raise ArgumentTypeError(f"cell is {cell!r}, and must be an nlm.Cell")
        if _whole("hidden_size", hidden_size, 1) % _whole("heads", heads, 1):
            raise ArgumentError(f"heads is {heads}, and must divide hidden_size, {hidden_size}")
        self.definition, self.heads = cell, int(heads)
        self._unit_names = tuple(cell._parameters_at_first)
        super().__init__(
            cell._tracer.register(hidden_size), input_size, hidden_size, num_layers, bias,
            batch_first, dropout, bidirectional, 0, device, dtype, weight_dropout=weight_dropout,
        )  # fmt: skip

    def _initialise(self, name: str, parameter: Tensor) -> None:
        own = name.removeprefix("parametrizations.").partition(".")[0].rpartition("_l")[0]
        if own in self._unit_names:
            nn.init.constant_(parameter, self.definition._parameters_at_first[own])
        else:
            super()._initialise(name, parameter)

    def _stack(self) -> Stack:
        return super()._stack()._replace(heads=self.heads, unit_names=self._unit_names)

    def extra_repr(self) -> str:
        heads = f", heads={self.heads}" * (self.heads > 1)
        return f"{self.definition!r}, {super().extra_repr()}{heads}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.cell = self.definition._tracer.register(self.hidden_size)


def slstm(z: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """c and its normaliser n are kept divided by exp(m), so that neither overflows."""
    (i, f, g, o), (_, c, n, m) = z, state
    log_forget = logsigmoid(f) + m
    m = torch.maximum(i, log_forget)
    i, f = torch.exp(i - m), torch.exp(log_forget - m)
    c, n = f * c + i * g.tanh(), f * n + i
    return o.sigmoid() * c / n, c, n, m


@functools.cache
def _slstm_cell() -> Cell:
    return Cell(slstm, gates=4, states=4, initial=(0.0, 0.0, 0.0, -math.inf))


class SLSTM(Recurrent):
    """Layers of xLSTM's scalar cell (Beck et al., 2024), whose input gate is exponential.

    With the gates i, f, g and o: c' = σ(f) c + exp(i) tanh(g), n' = σ(f) n + exp(i), and
    h' = σ(o) c' / n'. The state is (h, c, n, m), where c and n are held divided by exp(m), and m
    starts at -inf. This is the cell alone, without the convolution and norm of xLSTM's block.

    Args:
        input_size: D. This and the other arguments are those of `Recurrent`.
        hidden_size: H.
        heads: Blocks on the diagonal of each gate's recurrent weight.

    Returns:
        The output and the final (h, c, n, m).

    Shape:
        input (T, B, D), each state (layers · directions, B, H); output (T, B, directions · H).

    Raises:
        ValueError: `heads` does not divide `hidden_size`.

    Example:
        >>> layer = SLSTM(8, 32, heads=4)
        >>> output, (h, c, n, m) = layer(torch.randn(10, 4, 8))
        >>> output.shape, layer.weight_hh_l0.shape
        (torch.Size([10, 4, 32]), torch.Size([128, 8]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        weight_dropout: float = 0.0,
    ) -> None:
        super().__init__(
            _slstm_cell(), input_size, hidden_size, num_layers, bias, batch_first, dropout,
            bidirectional, device, dtype, heads=heads, weight_dropout=weight_dropout,
        )  # fmt: skip
