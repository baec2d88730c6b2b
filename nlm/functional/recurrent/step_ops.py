"""A step on the kernels, joined to autograd and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from nlm.functional.recurrent.arguments import WAY_OUT
from nlm.functional.wiring import (
    custom_op,
    empty_gradients,
    needs_autograd,
    refuse_transforms,
    save_for_backward,
    saved_tensors,
    spread,
)
from nlm.kernels.recurrent.operands import CELLS, Step


def _name(cell: str) -> str:
    return f"{'rnn' if CELLS[cell].gates == 1 else cell}_step on the kernels"


def on_kernels(
    step: Step, cell: str, dtype: torch.dtype, in_layer: bool = False
) -> tuple[Tensor, Tensor | None]:
    """A step `in_layer` follows cuDNN's setting for TF32, and any other that of matmuls."""
    refuse_transforms(_name(cell), WAY_OUT)
    if needs_autograd(step):
        state = _Step.apply(cell, dtype, in_layer, *step)
    else:
        state = recurrent_step(step.x, list(step[1:]), cell, dtype, False, in_layer)
    return state[0], None if step.c is None else state[1]


def _empty_state(
    x: Tensor, rest: list[Any], cell: str, dtype: torch.dtype, save: bool, *_: Any
) -> list[Tensor]:
    """Room for the new h, the new c if there is one, and any pre-activations to save."""
    (B, H), c, device = rest[0].shape, rest[1], x.device
    results = [torch.empty((B, H), dtype=dtype, device=device)]
    if c is not None:
        results.append(torch.empty((B, H), dtype=c.dtype, device=device))
    if save:
        results.append(torch.empty((B, CELLS[cell].num_preacts * H), dtype=dtype, device=device))
    return results


def _forward_flops(x: Tensor, rest: list[Any], *_: Any) -> int:
    step = Step._make((x, *rest))
    return 2 * len(x) * (step.w_ih.numel() + step.w_hh.numel())


@custom_op(_empty_state, _forward_flops)
def recurrent_step(
    x: Tensor,
    rest: list[Tensor | None],
    cell: str,
    dtype: torch.dtype,
    save: bool,
    in_layer: bool = False,
) -> list[Tensor]:
    import nlm.kernels.recurrent.step as kernels

    step, results = Step._make((x, *rest)), _empty_state(x, rest, cell, dtype, save)
    new_c = None if step.c is None else results[1]
    kernels.step_forward(step, cell, results[0], new_c, results[-1] if save else None, in_layer)
    return results


def _backward_flops(
    z: Tensor, upstream: list[Tensor], operands: list[Any], cell: str, wanted: list[Any], *_: Any
) -> int:
    step, want = Step._make(operands), Step._make(wanted)
    of_input, of_state = (step.w_ih.numel(), step.w_hh.numel())
    return 2 * len(z) * int(of_input * (want.x + want.w_ih) + of_state * (want.h + want.w_hh))


@custom_op(
    lambda z, dy, operands, cell, wanted, *_: empty_gradients(operands, wanted), _backward_flops
)
def recurrent_step_backward(
    z: Tensor,
    upstream: list[Tensor],
    operands: list[Tensor | None],
    cell: str,
    wanted: list[bool],
    in_layer: bool = False,
) -> list[Tensor]:
    import nlm.kernels.recurrent.step as kernels

    gradients = empty_gradients(operands, wanted)
    dc = upstream[1] if CELLS[cell].has_cell_state else None
    out = Step._make(spread(gradients, wanted))
    kernels.step_backward(Step._make(operands), cell, z, upstream[0], dc, out, in_layer)
    return gradients


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cell: str, dtype: torch.dtype, in_layer: bool, *operands: Any
    ) -> tuple[Tensor, ...]:
        *state, z = recurrent_step(operands[0], list(operands[1:]), cell, dtype, True, in_layer)
        save_for_backward(ctx, True, z, *operands)
        ctx.cell, ctx.in_layer = cell, in_layer
        return tuple(state)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        z, *operands = saved_tensors(ctx, _name(ctx.cell), WAY_OUT, *upstream)
        wanted = list(ctx.needs_input_grad[3:])
        gradients = recurrent_step_backward(
            z, list(upstream), operands, ctx.cell, wanted, ctx.in_layer
        )
        return None, None, None, *spread(gradients, wanted)
