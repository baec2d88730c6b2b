"""A layer's input in any of its forms, checked and brought to one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nlm.functional.checks import (
    ArgumentError,
    ArgumentTypeError,
    check_device,
    check_shape,
    check_tensor,
    check_values,
)
from nlm.functional.head.arguments import INTEGERS, integer
from nlm.functional.recurrent.arguments import read_resets
from nlm.functional.wiring import custom_op


@dataclass
class Sequences:
    x: Tensor  # (T, B, D), or (B, T, D) if batch_first, or (N, D) if packed
    batch: tuple[int, ...]  # (B,), or () if the caller's input had no batch axis
    batch_first: bool
    packed: PackedSequence | None
    lengths: Tensor | None
    resets: Tensor | None  # (N,)

    def state_in(self, state: Tensor) -> Tensor:
        if self.packed is not None and self.packed.sorted_indices is not None:
            return state.index_select(1, self.packed.sorted_indices)
        return state if self.batch else state.unsqueeze(1)

    def state_out(self, state: Tensor) -> Tensor:
        if self.packed is not None and self.packed.unsorted_indices is not None:
            return state.index_select(1, self.packed.unsorted_indices)
        return state if self.batch else state.squeeze(1)

    def tokens_out(self, values: Tensor) -> Tensor:
        return values if self.batch else values.squeeze(-2)

    def output(self, y: Tensor) -> Any:
        return self.tokens_out(y) if self.packed is None else PackedSequence(y, *self.packed[1:])

    def ragged(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """x with its padding zeroed, since 0·NaN would reach W_ih; the lengths; the offsets."""
        x = self.x
        if self.packed is not None:
            lengths, offsets = packed_order(x, self.packed.batch_sizes, self.batch[0])
            return x, lengths, offsets
        if self.lengths is None:
            return x, None, None
        padding = padding_of(self.lengths, x.shape[int(self.batch_first)])
        return (
            x.masked_fill((padding if self.batch_first else padding.T)[..., None], 0),
            self.lengths,
            None,
        )


@custom_op(lambda lengths, T: lengths.new_empty((lengths.shape[0], T), dtype=torch.bool))
def padding_of(lengths: Tensor, T: int) -> Tensor:
    check_values("lengths", lengths, (lengths >= 0) & (lengths <= T), f"needs values from 0 to {T}")
    return torch.arange(T, device=lengths.device) >= lengths[:, None]


def check_batch_sizes(batch_sizes: Tensor, N: int, B: int) -> None:
    """They are on the CPU, so this waits for nothing."""
    falls = batch_sizes[0] == B and batch_sizes[-1] > 0 and (batch_sizes.diff() <= 0).all()
    if not falls or batch_sizes.sum() != N:
        raise ArgumentError(
            f"input has batch_sizes {batch_sizes}, and needs them to fall from {B} and to add up "
            f"to its {N} tokens"
        )


@custom_op(lambda x, sizes, B: [x.new_empty(n, dtype=torch.int64) for n in (B, sizes.shape[0])])
def packed_order(x: Tensor, batch_sizes: Tensor, B: int) -> list[Tensor]:
    """Each row's length, and each step's first token."""
    check_batch_sizes(batch_sizes, len(x), B)
    ends = batch_sizes.cumsum(0)
    lengths = torch.searchsorted(-batch_sizes, -torch.arange(B, device="cpu"))
    return [values.to(x.device, non_blocking=True) for values in (lengths, ends - batch_sizes)]


def read_sequences(
    input: Any, D: int, batch_first: bool, lengths: Any, resets: Tensor | None
) -> Sequences:
    packed = input if isinstance(input, PackedSequence) else None
    x = check_tensor("input", input if packed is None else packed.data)
    batched = x.dim() == 3
    if x.dim() not in ((2, 3) if packed is None else (2,)) or x.shape[-1] != D:
        padded = f"({'B, T' if batch_first else 'T, B'}, {D}) or (T, {D})"
        needs = padded if packed is None else f"(N, {D}) when packed"
        raise ArgumentError(f"input has shape {tuple(x.shape)}, and needs {needs}")
    batch_first = batch_first and batched
    if x.shape[int(batch_first)] == 0:
        raise ArgumentError(f"input has shape {tuple(x.shape)}, and needs at least one step")
    if resets is not None:
        resets = resets.data if isinstance(resets, PackedSequence) else resets
        resets = read_resets(resets, x).flatten()
    if packed is not None:
        if lengths is not None:
            raise ArgumentError(
                "lengths is given, and must be None for a PackedSequence, which has its own"
            )
        order = packed.sorted_indices
        B = int(packed.batch_sizes[0]) if order is None else order.shape[0]
        return Sequences(x, (B,), False, packed, None, resets)
    batch = (x.shape[1 - batch_first],) if batched else ()
    if lengths is not None:
        if isinstance(lengths, list | tuple):
            steps = [integer("a length", n) for n in lengths]
            lengths = torch.tensor(steps, dtype=torch.int64, device="cpu")
            lengths = lengths.to(x.device, non_blocking=True)
        check_device("lengths", check_tensor("lengths", lengths), x.device)
        if lengths.dtype not in INTEGERS:
            raise ArgumentTypeError(f"lengths has dtype {lengths.dtype}, and needs an integer one")
        lengths = lengths if batched or lengths.shape != (1,) else lengths[0]
        check_shape("lengths", lengths, batch, "input's batch")
        lengths = lengths.reshape(-1).long()
    return Sequences(x if batched else x.unsqueeze(1), batch, batch_first, None, lengths, resets)
