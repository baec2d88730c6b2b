"""One case: check each contender against float64, then time those that are right."""

import math
from dataclasses import dataclass

import torch

from nlm.bench import timer
from nlm.bench.cases import SPREAD, Case, make_tensors, stepper
from nlm.bench.check import judge_for
from nlm.bench.contenders import EAGER, OURS, YARDSTICKS, Contender
from nlm.functional.backends import describe
from nlm.reference.error import allowed_error

PEER_ERROR = 0.2  # a peer may be coarse, and its row shows by how much. Beyond this it is wrong.


@dataclass
class Row:
    contender: str
    seconds: float | None = None
    spread: float | None = None
    peak_bytes: int | None = None  # beyond the inputs, so with the output and gradients
    error: float | None = None  # the worst of the output's and the gradients'
    note: str = ""  # why there is no time


def measure(
    case: Case, contenders: dict[str, Contender], device: torch.device, rounds: int
) -> list[Row]:
    """A row for each contender. One that is missing, fails or is wrong gets a note and no time."""
    dtype = getattr(torch, case.dtype)
    tensors = make_tensors(case, device)
    judge = judge_for(case, tensors)
    graphed = case.graph and device.type == "cuda"
    rows = {name: Row(name) for name in contenders}
    calls: dict[str, timer.Call] = {}
    for name, row in rows.items():
        try:
            forward = contenders[name](case, tensors)
            step = stepper(forward, {} if name in YARDSTICKS else tensors)
            if name in YARDSTICKS:
                step()
            else:
                error = judge(step())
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
    del judge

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
