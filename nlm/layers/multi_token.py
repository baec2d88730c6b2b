"""Multi-token prediction, as in section 2.2 of the DeepSeek-V3 report (arXiv 2412.19437)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nlm import functional as F
from nlm.functional.checks import ArgumentError, check_shape, check_tensor
from nlm.functional.head.arguments import check_ids, integer, number
from nlm.functional.recurrent.arguments import check_resets
from nlm.layers.head import OutputLayer


class _Depth(nn.Module):
    """From one depth's states and the next token's embedding to the next depth's states."""

    def __init__(
        self, D: int, block: nn.Module, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.hidden_norm, self.embedding_norm, self.output_norm = (
            nn.RMSNorm(D, eps=1e-6, device=device, dtype=dtype) for _ in range(3)
        )
        self.projection = nn.Linear(2 * D, D, bias=False, device=device, dtype=dtype)
        self.block = block

    def forward(self, hidden: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The states for the next depth, and the same normalised for the head."""
        joined = torch.cat([self.hidden_norm(hidden), self.embedding_norm(embeddings)], -1)
        hidden = self.block(self.projection(joined))
        return hidden, self.output_norm(hidden.to(joined.dtype))


class MultiTokenHead(OutputLayer):
    """An output layer that also learns to predict `depth` further tokens, with the same matrix.

    `head(hidden, target, embeddings)` takes a model's last states (..., T, D), its next tokens
    (..., T) and the embeddings of its input tokens (..., T, D). At position t, depth k joins the
    state of depth k - 1 with the embedding at t + k, passes them through a projection and
    `blocks[k - 1]`, and predicts `target[t + k]`. A block maps (..., T, D) to the same, and must be
    causal. Without `blocks` there is only the projection. `resets`, booleans (..., T), marks the
    first input token of each packed document, and no depth then predicts across one.

    The result is the next token's mean loss plus `extra_weight` times the mean of the other
    depths' losses, from one fused call. `per_depth=True` gives the depth + 1 mean losses instead.
    A depth with no token to predict has a loss of 0. `head(hidden)` gives the next token's
    probabilities, as `LinearSoftmax` does.

    >>> head, embedding = MultiTokenHead(16, 1000, depth=2), nn.Embedding(1000, 16)
    >>> ids = torch.randint(1000, (4, 11))
    >>> embeddings = embedding(ids[:, :-1])
    >>> head(embeddings.cumsum(1), ids[:, 1:], embeddings, per_depth=True).shape
    torch.Size([3])
    """

    def __init__(
        self,
        in_features: int,
        vocab_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        depth: int = 1,
        blocks: Sequence[nn.Module] | None = None,
        extra_weight: float = 0.3,
        softcap: float | None = None,
        memory_budget: int | str | None = None,
        sampled_backward: float | None = None,
    ) -> None:
        super().__init__(
            in_features, vocab_size, bias, device, dtype,
            softcap=softcap, memory_budget=memory_budget, sampled_backward=sampled_backward,
        )  # fmt: skip
        number("depth", integer("depth", depth), 0)
        if blocks is not None and len(blocks) != depth:
            raise ArgumentError(f"blocks has {len(blocks)} modules, and needs {depth}, one a depth")
        self.extra_weight = number("extra_weight", extra_weight, 0)
        self.depths = nn.ModuleList(
            _Depth(in_features, block, device, dtype)
            for block in blocks or [nn.Identity() for _ in range(depth)]
        )

    def forward(
        self,
        input: Tensor,
        target: Tensor | None = None,
        embeddings: Tensor | None = None,
        *,
        resets: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        skip_ignored: bool = True,
        per_depth: bool = False,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        if target is None:
            return self.probabilities(input, temperature)
        inputs, targets = self._every_depth(input, target, embeddings, resets, ignore_index)
        counts = (targets != ignore_index).flatten(1).sum(1).clamp(min=1)
        shares = 1 / counts.to(torch.promote_types(input.dtype, torch.float32))
        if not per_depth:
            extra = self.extra_weight / max(len(self.depths), 1)
            shares = torch.cat([shares[:1], shares[1:] * extra])
        loss = F.linear_cross_entropy(
            inputs,
            self.weight,
            targets,
            reduction="none" if per_depth else "sum",
            token_weight=shares.view(-1, *[1] * target.dim()).expand(targets.shape),
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            skip_ignored=skip_ignored,
            sampled_backward=self.sampled_backward,
            generator=generator,
            **self.head_options(temperature),
        )
        return loss.flatten(1).sum(1) if per_depth else loss

    def _every_depth(
        self,
        hidden: Tensor,
        target: Tensor,
        embeddings: Tensor | None,
        resets: Tensor | None,
        ignore_index: int,
    ) -> tuple[Tensor, Tensor]:
        """Every depth keeps the length T, with an ignored tail, so that blocks see one shape."""
        if check_tensor("input", hidden).dim() < 2 or hidden.shape[-1] != self.in_features:
            raise ArgumentError(
                f"input has shape {tuple(hidden.shape)}, and needs (..., T, {self.in_features})"
            )
        check_ids("target", target, hidden)
        check_shape("target", target, hidden.shape[:-1], "input without its last axis")
        if resets is not None:
            check_resets(resets, hidden)

        def within_document(ids: Tensor) -> Tensor:
            """A document's last token predicts nothing, and so hands no target to those before."""
            if resets is None:
                return ids
            return ids.masked_fill(pad(resets, (0, 1))[..., 1:], ignore_index)

        inputs, targets = [hidden], [within_document(target.long())]
        for depth in self.depths:
            embeddings = check_tensor("embeddings", embeddings)
            check_shape("embeddings", embeddings, inputs[0].shape, "input")
            embeddings = pad(embeddings, (0, 0, 0, 1))[..., 1:, :]
            hidden, normalised = depth(hidden.to(inputs[0].dtype), embeddings)
            inputs.append(normalised)
            targets.append(within_document(pad(targets[-1], (0, 1), value=ignore_index)[..., 1:]))
        return torch.stack(inputs), torch.stack(targets)
