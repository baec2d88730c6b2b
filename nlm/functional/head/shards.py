"""A head whose weight is a DTensor sharded by rows: this rank's part, and the exchanges.

Every rank has the same tokens, and computes the same result from the same gathered numbers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.checks import ArgumentError, check_shape, check_tensor, is_dtensor
from nlm.functional.head import driver
from nlm.functional.head.options import Inputs, Options


class Shard(NamedTuple):
    mesh: Any
    V: int

    @property
    def largest(self) -> int:
        """Shards are cut as `torch.chunk` cuts, so the last may be shorter, or empty."""
        return -(-self.V // self.mesh.size())

    @property
    def vocab_range(self) -> slice:
        start = min(self.mesh.get_local_rank() * self.largest, self.V)
        return slice(start, min(start + self.largest, self.V))

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's values along a new first axis. Backward exchanges nothing."""
        from torch.distributed import tensor

        return tensor.DTensor.from_local(own[None], self.mesh, [tensor.Shard(0)]).full_tensor()

    def shared(self, value: Tensor) -> Tensor:
        """A tensor that all ranks hold. Backward adds up what each finds of its gradient."""
        from torch.distributed import tensor

        whole = tensor.DTensor.from_local(value, self.mesh, [tensor.Replicate()])
        return whole.to_local(grad_placements=[tensor.Partial()])


def localise(input: Tensor, weight: Any, bias: Any, *ids: Tensor) -> tuple[Any, ...]:
    """The `Shard` of a DTensor weight, and then the same arguments as plain tensors."""
    from torch.distributed import tensor

    mesh = weight.device_mesh

    def local(name: str, value: Any, placement: Any) -> Any:
        if not is_dtensor(value):
            return check_tensor(name, value)
        if value.device_mesh != mesh or tuple(value.placements) != (placement,):
            raise ArgumentError(
                f"{name} has placements {tuple(value.placements)} on {value.device_mesh}, and "
                f"needs ({placement!r},) on linear_weight's mesh of one dimension; redistribute it"
            )
        return value.to_local()

    shard, rows = Shard(mesh, weight.shape[0]), local("linear_weight", weight, tensor.Shard(0))
    if bias is not None:
        whole = bias if is_dtensor(bias) else check_tensor("linear_bias", bias)
        check_shape("linear_bias", whole, (shard.V,), "linear_weight")
        if is_dtensor(bias) and not bias.placements[0].is_replicate():
            bias = local("linear_bias", bias, tensor.Shard(0))
        else:
            bias = shard.shared(local("linear_bias", bias, tensor.Replicate()))[shard.vocab_range]
    x = shard.shared(local("input", input, tensor.Replicate()))
    return shard, x, rows, bias, *(local("the ids", each, tensor.Replicate()) for each in ids)


class Local(NamedTuple):
    """One rank's head."""

    shard: Shard
    inputs: Inputs
    options: Options

    def run(
        self, op: str, ids: Tensor | None = None, class_weight: Tensor | None = None, **own: Any
    ) -> list[Tensor]:
        """`op` on this rank's classes alone."""
        inputs, options = self.inputs, self.options
        return driver.run(
            Inputs(
                inputs.x, inputs.weight, inputs.bias,
                ids=ids, class_weight=class_weight, uniform=inputs.uniform,
            ),
            Options(
                op, options.temperature, options.softcap, options.budget,
                skip_ignored=options.skip_ignored, sampled_backward=options.sampled_backward, **own,
            ),
        )  # fmt: skip

    def nonempty(self) -> tuple["Local", Tensor]:
        """A head that has a softmax, and what to add to its logits: -inf if this one has none.

        A shard may be empty, or all of it banned. Its rank still has to take part in backward.
        """
        x, weight, bias = self.inputs.x, self.inputs.weight, self.inputs.bias
        offset = x.new_full((), -torch.inf, dtype=acc_dtype(x.dtype))
        if len(weight) == 0:
            weight = torch.cat([weight, weight.new_zeros(1, weight.shape[1])])
            bias = None if bias is None else torch.cat([bias, bias.new_zeros(1)])
        elif bias is None or self.options.softcap is not None:
            offset = torch.zeros_like(offset)
        else:
            banned = bias.max() == -torch.inf
            bias, offset = bias.masked_fill(banned, 0), offset.where(banned, 0)
        uniform = self.inputs.uniform
        if uniform is not None:  # every rank has drawn for the whole vocabulary
            uniform = uniform.roll(-self.shard.vocab_range.start)[: len(weight)]
        return Local(self.shard, Inputs(x, weight, bias, uniform=uniform), self.options), offset

    def logit(self, ids: Tensor) -> Tensor:
        """Scaled, and of one local class for each token."""
        inputs, softcap = self.inputs, self.options.softcap
        dtype = acc_dtype(inputs.x.dtype)
        z = (inputs.x.to(dtype) * inputs.weight[ids].to(dtype)).sum(1)
        if inputs.bias is not None:
            z = z + inputs.bias[ids]
        if softcap is not None:
            z = softcap * torch.tanh(z / softcap)
        return z / self.options.temperature


def log_shares(sums: Tensor) -> Tensor:
    """`log_softmax` over the ranks, which keeps the small logarithm of a share close to 1."""
    top = torch.zeros_like(sums, dtype=torch.bool).scatter_(0, sums.argmax(0, keepdim=True), True)
    below = sums - sums.where(top, 0).sum(0)
    return below.where(~top, 0) - below.exp().where(~top, 0).sum(0).log1p()
