"""Truncated backpropagation through time, on one process or several."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from nlm.models.composition import State
from nlm.training.batches import IGNORED, Batches
from nlm.training.recipe import Recipe

DIVERGED = 5.0  # times the loss of guessing


class DivergedError(ArithmeticError):
    pass


def rate_at(recipe: Recipe, step: int, steps: int, per_epoch: int) -> float:
    if step < recipe.warmup:
        return recipe.lr * (step + 1) / (recipe.warmup + 1)
    progress = (step - recipe.warmup) / max(steps - recipe.warmup, 1)
    if recipe.schedule == "halving":
        return recipe.lr * 0.5 ** max(step // per_epoch + 1 - recipe.hold, 0)
    if recipe.schedule == "cosine":
        return recipe.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
    return recipe.lr * (1 - progress)


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Only matrices decay: no bias, gain or rate of a scan."""
    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": decay} for decay in (0.0, recipe.weight_decay)
    ]
    for name, parameter in model.named_parameters():
        groups[parameter.dim() > 1 and not name.endswith("A_log")]["params"].append(parameter)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.lr)
    return torch.optim.AdamW(groups, recipe.lr, (0.9, recipe.beta2), fused=True)


class Trainer:
    """Processes share out each batch's rows. All chance comes from the seed, step and rank."""

    def __init__(self, model: nn.Module, recipe: Recipe, ids: Tensor, V: int) -> None:
        self.model, self.recipe, self.V = model, recipe, V
        model.get_submodule("head").sampled_backward = recipe.sampled_backward  # type: ignore[assignment]
        self.device = next(model.parameters()).device
        self.batches = Batches(ids, recipe.batch, recipe.length, recipe.carry)
        self.steps = recipe.total_steps(len(self.batches))
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.forward = nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model
        self.optimizer = _optimizer(model, recipe)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=recipe.precision == "float16")
        self.state: State = []
        self.losses: list[float] = []
        self._unread: list[Tensor] = []  # reading a loss waits for the device

    @property
    def done(self) -> int:
        return len(self.losses) + len(self._unread)

    def step(self) -> None:
        recipe, step = self.recipe, self.done
        seeds = np.random.SeedSequence([recipe.seed % 2**64, step]).generate_state(1 + self.ranks)
        inputs, targets = self.batches.at(step, int(seeds[0]))
        torch.manual_seed(int(seeds[1 + self.rank]))
        own, counted = slice(self.rank, None, self.ranks), targets != IGNORED
        # DDP takes the mean over ranks, and they may hold different numbers of targets.
        share = self.ranks * int(counted[own].sum()) / int(counted.sum())
        for group in self.optimizer.param_groups:
            group["lr"] = rate_at(recipe, step, self.steps, len(self.batches))

        self.model.train()
        state = [] if self.batches.starts_afresh(step) else self.state
        narrow = recipe.precision != "float32"
        with torch.autocast(
            self.device.type, getattr(torch, recipe.precision) if narrow else None, narrow
        ):
            batch = (each[own].to(self.device) for each in (inputs, targets))
            loss, self.state = self.forward(*batch, state)
        self.optimizer.zero_grad()
        self.scaler.scale(loss * share).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._unread.append(loss.detach() * share if share else torch.zeros_like(loss))

    def read_losses(self) -> float:
        """The mean loss since the last call. Raises if training has diverged."""
        recent = torch.stack(self._unread)
        if self.ranks > 1:
            dist.all_reduce(recent.div_(self.ranks))
        self.losses += recent.tolist()
        self._unread.clear()
        mean = recent.mean().item()
        sizes = torch.stack([p.detach().abs().max() for p in self.model.parameters()])
        if not (mean < DIVERGED * math.log(self.V) + self.losses[0] and sizes.isfinite().all()):
            raise self.diverged(mean)
        return mean

    def diverged(self, loss: float) -> DivergedError:
        hint = ", or --precision bfloat16" * (self.recipe.precision == "float16")
        return DivergedError(
            f"training diverged by step {self.done:,}, with a loss of {loss:.3g}; "
            f"try an --lr below {self.recipe.lr:g}{hint}"
        )

    def tensors(self) -> dict[str, Tensor]:
        """What a run needs beside its weights, to go on with the same bits. Every rank calls."""
        states: list[Any] = [[part.cpu() for part in self.state]] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(states, states[0])
        saved = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for rank, state in enumerate(states):
            saved |= {f"state.{self.ranks}.{rank}.{n}": part for n, part in enumerate(state)}
        for number, moments in self.optimizer.state_dict()["state"].items():
            saved |= {f"optimizer.{number}.{name}": value for name, value in moments.items()}
        scaling = self.scaler.state_dict().items()
        return saved | {
            f"scaler.{name}": torch.from_numpy(np.array(value)) for name, value in scaling
        }

    def restore(self, saved: dict[str, Tensor]) -> None:
        """With another number of ranks, the streams start from an empty state."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): t for n, t in saved.items() if n.startswith(prefix)}

        self.losses, state = saved["losses"].tolist(), under(f"state.{self.ranks}.{self.rank}.")
        self.state = [state[str(n)].to(self.device) for n in range(len(state))]
        numbers = {name.partition(".")[0] for name in under("optimizer.")}
        moments = {int(number): under(f"optimizer.{number}.") for number in numbers}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.scaler.load_state_dict({name: t.item() for name, t in under("scaler.").items()})
