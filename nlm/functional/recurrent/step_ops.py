"""A step on the kernels, joined to autograd and `torch.compile`."""

from collections.abc import Sequence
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
from nlm.kernels.recurrent.operands import CELLS, Step, step_from_flat


def _name(cell: str) -> str:
    if CELLS[cell].traced:
        return "a recurrent layer on the kernels"
    return f"{'rnn' if CELLS[cell].gates == 1 else cell}_step on the kernels"


def on_kernels(
    step: Step, cell: str, dtype: torch.dtype, in_layer: bool = False
) -> Sequence[Tensor]:
    """The new h and cell states.

    A step `in_layer` follows cuDNN's setting for TF32, and any other that of matmuls.
    """
    refuse_transforms(_name(cell), WAY_OUT)
    x, *rest = tensors = step.flat()
    if needs_autograd(tensors):
        return _Step.apply(cell, dtype, in_layer, *tensors)
    return recurrent_step(x, rest, cell, dtype, False, in_layer)


def _empty_results(step: Step, cell: str, dtype: torch.dtype, save: bool) -> list[Tensor]:
    """Room for the new h, the new cell states, and any pre-activations to save."""
    (B, H), device = step.h.shape, step.x.device
    results = [torch.empty((B, H), dtype=dtype, device=device)]
    for c in step.c:
        results.append(torch.empty((B, H), dtype=c.dtype, device=device))
    if save:
        results.append(torch.empty((B, CELLS[cell].num_preacts * H), dtype=dtype, device=device))
    return results


def _empty_state(
    x: Tensor, rest: list[Any], cell: str, dtype: torch.dtype, save: bool, *_: Any
) -> list[Tensor]:
    return _empty_results(step_from_flat((x, *rest), cell), cell, dtype, save)


def _forward_flops(x: Tensor, rest: list[Any], cell: str, *_: Any) -> int:
    step = step_from_flat((x, *rest), cell)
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

    step = step_from_flat((x, *rest), cell)
    results = _empty_results(step, cell, dtype, save)
    new_state = tuple(results[: 1 + len(step.c)])
    kernels.step_forward(step, cell, new_state, results[-1] if save else None, in_layer)
    return results


def _backward_flops(
    z: Tensor, upstream: list[Tensor], operands: list[Any], cell: str, wanted: list[Any], *_: Any
) -> int:
    step, want = step_from_flat(operands, cell), step_from_flat(wanted, cell)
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
    step, out = step_from_flat(operands, cell), step_from_flat(spread(gradients, wanted), cell)
    kernels.step_backward(step, cell, z, tuple(upstream), out, in_layer)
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
