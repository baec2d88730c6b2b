"""One case: check each contender against float64, then time those that are right."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nlm.bench import timer
from nlm.bench.cases import LOSS, SPREAD, Case, Tensors, make_tensors
from nlm.bench.contenders import EAGER, FLOOR, OURS, Contender, Forward
from nlm.functional.backends import describe
from nlm.reference import exact
from nlm.reference.error import allowed_error

PIECE = 256  # tokens in float64 at a time
PEER_ERROR = 0.2  # a peer may be coarse, and its row shows by how much. Beyond this it is wrong.


@dataclass
class Row:
    contender: str
    seconds: float | None = None
    spread: float | None = None
    peak_bytes: int | None = None  # beyond the inputs, so with the output and gradients
    error: float | None = None  # the worst of the output's and the gradients'
    note: str = ""  # why there is no time


def stepper(forward: Forward, tensors: Tensors) -> Callable[[], list[Tensor]]:
    """Forward, and backward to every tensor that takes a gradient. Gives all their results."""
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if not trained:
        return lambda: [forward()]
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        output = forward()
        if not upstream:
            upstream.append(torch.ones_like(output))
        return [output.detach(), *torch.autograd.grad(output, trained, upstream)]

    return step


def exact_results(case: Case, tensors: Tensors) -> list[Tensor]:
    """What `stepper` should give, from the float64 formula, rounded to float32."""
    wide = {
        name: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in tensors.items()
    }
    formula = functools.partial(getattr(exact, case.op), **wide, **case.options)
    if case.op != LOSS:
        return [result.float() for result in stepper(formula, wide)()]
    x, target = wide["input"], wide["target"]
    total, count = x.new_zeros(()), (target != -100).sum()
    for start in range(0, case.rows, PIECE):
        rows = slice(start, start + PIECE)
        loss = formula(input=x[rows], target=target[rows], reduction="sum") / count
        if case.backward:
            loss.backward()
        total += loss.detach()
    return [total.float(), *(t.grad.float() for t in wide.values() if t.grad is not None)]


def _worst_error(results: list[Tensor], wanted: list[Tensor]) -> float:
    errors = [
        ((result - truth).norm() / truth.norm()).nan_to_num(math.inf, math.inf).item()
        for result, truth in zip(results, wanted, strict=True)
    ]
    return max(errors)


def measure(
    case: Case, contenders: dict[str, Contender], device: torch.device, rounds: int
) -> list[Row]:
    """A row for each contender. One that is missing, fails or is wrong gets a note and no time."""
    dtype = getattr(torch, case.dtype)
    tensors = make_tensors(case, device)
    wanted = exact_results(case, tensors)
    graphed = case.graph and device.type == "cuda"
    rows = {name: Row(name) for name in contenders}
    calls: dict[str, timer.Call] = {}
    for name, row in rows.items():
        try:
            forward = contenders[name](case, tensors)
            step = stepper(forward, {} if name == FLOOR else tensors)
            if name == FLOOR:
                step()
            else:
                error = _worst_error(step(), wanted)
                row.error = error if math.isfinite(error) else None
                limit = PEER_ERROR
                if name.startswith(OURS):
                    plain_error = rows.get(EAGER, Row(EAGER)).error or 0.0
                    limit = allowed_error(plain_error, dtype, 6 * SPREAD)
                if error > limit:
                    row.note = f"wrong: off by {error:.2g}"
                    continue
                row.peak_bytes = timer.peak_bytes(step, device)
            calls[name] = timer.captured(step) if graphed else step
        except Exception as failure:  # noqa: BLE001 (a peer can fail in any way, and its row says so)
            timer.wait_for(device)  # raises if the failure broke the device for everyone
            row.note = f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
    del wanted

    interpreted = describe(device, dtype).endswith("interpreted")
    for name, (seconds, spread) in timer.time_interleaved(calls, device, rounds).items():
        if interpreted:
            rows[name].note = "ran; interpreter time is not a speed"
        else:
            rows[name].seconds = seconds / (timer.GRAPH_CALLS if graphed else 1)
            rows[name].spread = spread
    return list(rows.values())


def ran(row: Row) -> bool:
    return not row.note or row.note.startswith("ran;")
