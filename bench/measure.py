"""One case: check each contender against float64, then time those that are right."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nlm.bench import timer
from nlm.bench.case import EAGER, OURS, Case, Entrant, is_approximate, is_yardstick
from nlm.bench.memory import refuse_to_swap
from nlm.bench.ops import OPS
from nlm.bench.ops.head import SPREAD
from nlm.bench.standing import UNCLEAR, Row, best_peer, row_of, verdict
from nlm.reference.error import allowed_error

PEER_ERROR = 0.2  # a peer may be coarse, and its row shows by how much. Beyond this it is wrong.
UNTIMED = "ran; interpreter time is not a speed"
EXCUSED = ("not run", "unsupported")  # how the notes start that are no failure


def ran(row: Row) -> bool:
    return row.note in ("", UNTIMED)


def takes_tf32(case: Case, device: torch.device) -> bool:
    allowed = OPS[case.op].tf32.fp32_precision == "tf32"
    return allowed and device.type == "cuda" and case.dtype == "float32"


def measure(
    case: Case, contenders: dict[str, Entrant], device: torch.device, seconds: float | None
) -> list[Row]:
    """A row for each contender, timed for at most about `seconds` in all, or only checked.

    One that is missing, fails or is wrong gets a note and no time.
    """
    op = OPS[case.op]
    rounding = torch.float16 if takes_tf32(case, device) else case.torch_dtype  # the same bits
    rounding = torch.bfloat16 if case.autocast else rounding
    tensors = op.tensors(case, device)
    judge = op.judge(case, tensors)
    graphed = case.graph and device.type == "cuda"
    rows = {name: Row(name) for name in contenders}
    calls: dict[str, timer.Call] = {}
    for name, row in rows.items():
        with _noting_failure(row, device):
            refuse_to_swap(case, name, device)
            step = contenders[name](case, tensors)
            if is_yardstick(name):
                step()
            else:
                error = judge(step())
                row.error = error if math.isfinite(error) else None
                limit = PEER_ERROR
                if name.startswith(OURS) and not is_approximate(name):
                    plain = rows.get(EAGER, Row(EAGER))
                    limit = allowed_error((plain.error or 0) * ran(plain), rounding, 6 * SPREAD)
                if error > limit:
                    row.note = f"wrong: off by {error:.2g}"
                    continue
                if seconds is not None:
                    row.peak_bytes = timer.peak_bytes(step, device)
            calls[name] = step
    del judge
    # Only now, since a contender may move the inputs that all share: cuDNN packs its weights.
    for name in list(calls) if graphed else ():
        with _noting_failure(rows[name], device):
            calls[name] = timer.captured(calls.pop(name))

    if seconds is None:
        for name in calls:
            rows[name].note = UNTIMED
    else:
        calls_in_one = timer.GRAPH_CALLS if graphed else 1

        def note_and_judge(timings: dict[str, timer.Timing]) -> bool:
            for name, timing in timings.items():
                rows[name].seconds, rows[name].spread = timing.seconds / calls_in_one, timing.spread
                rows[name].rounds = [each / calls_in_one for each in timing.rounds]
            everyone = list(rows.values())
            return verdict(row_of(everyone), best_peer(everyone)) not in (UNCLEAR, None)

        note_and_judge(timer.time_interleaved(calls, device, seconds, decided=note_and_judge))
    return list(rows.values())


@contextmanager
def _noting_failure(row: Row, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # noqa: BLE001 (a peer can fail in any way, and its row says so)
        timer.wait_for(device)  # raises if the failure broke the device for everyone
        row.note = _why(failure)


def _why(failure: Exception) -> str:
    kinds = {ImportError: "missing", torch.OutOfMemoryError: "out of memory"}
    kinds |= {MemoryError: "out of memory", NotImplementedError: "unsupported"}
    kind = next((word for each, word in kinds.items() if isinstance(failure, each)), None)
    return f"{kind or type(failure).__name__}: {failure}".splitlines()[0][:200]
