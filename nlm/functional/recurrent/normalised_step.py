"""A step with layer normalisation, which is a layer over one token."""

from typing import Any

from torch import Tensor

from nlm.functional.checks import ArgumentError, check_shape, check_tensor
from nlm.functional.recurrent.arguments import read_resets, split_state
from nlm.functional.recurrent.sequences import read_sequences
from nlm.functional.recurrent.stack import Stack, run_stack
from nlm.kernels.recurrent.operands import CELLS


def normalised_step(
    cell: str, input: Tensor, hx: Any, parameters: dict[str, Tensor], resets: Tensor | None
) -> Any:
    D, H = parameters["weight_ih"].shape[1], parameters["weight_hh"].shape[1]
    if check_tensor("input", input).dim() not in (1, 2) or input.shape[-1] != D:
        raise ArgumentError(f"input has shape {tuple(input.shape)}, and needs (B, {D}) or ({D},)")
    if resets is not None:
        resets = read_resets(resets, input)[None]

    def as_a_layers(name: str, state: Tensor) -> Tensor:
        check_shape(name, check_tensor(name, state), (*input.shape[:-1], H), "input and weight_hh")
        return state[None]

    memory = CELLS[cell].cell_states
    if hx is not None and memory:
        hx = tuple(map(as_a_layers, ("hx[0]", "hx[1]"), split_state(hx)))
    elif hx is not None:
        hx = as_a_layers("hx", hx)
    stack = Stack(
        cell, layers=1, directions=1, D=D, H=H, P=H, bias="bias_ih" in parameters, layer_norm=True,
        training=False, dropout=0.0, weight_dropout=0.0, zoneout=(0.0, 0.0),
    )  # fmt: skip
    sequences = read_sequences(input[None], D, False, None, resets)
    named = {f"{name}_l0": parameter for name, parameter in parameters.items()}
    _, state = run_stack(stack, sequences, hx, named, cells=False)
    return (state[0][0], state[1][0]) if memory else state[0]
