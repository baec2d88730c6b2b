"""Whether a case, and each of its contenders, fits the machine."""

from dataclasses import replace

import torch

from nlm.bench.case import EAGER, Case
from nlm.bench.ops import OPS
from nlm.system.memory import capacity, require


def needed_bytes(case: Case) -> float:
    """The inputs and their gradients, the check's wide copies of them, and what it holds."""
    op = OPS[case.op]
    work = op.work(case)
    checking = 8 * (work.activations if work.checked is None else work.checked)
    if work.bytes > 2**50:  # too large even for a meta tensor's size
        return work.bytes + checking

    def inputs(layers: int) -> int:
        tensors = op.tensors(replace(case, layers=layers), torch.device("meta")).values()
        return sum(t.nbytes * 2 + t.numel() * (8 + 20 * t.requires_grad) for t in tensors)

    if case.layers <= 2:
        return checking + inputs(case.layers)
    return checking + inputs(2) + (case.layers - 2) * (inputs(3) - inputs(2))


def require_room(case: Case, device: torch.device) -> None:
    require(f"{case.name}, with its float64 check,", needed_bytes(case), device)


def refuse_to_swap(case: Case, contender: str, device: torch.device) -> None:
    """A GPU raises when it is full. A CPU swaps, or has the process killed."""
    op = OPS[case.op]
    plain = contender == EAGER or any(peer.plain for peer in op.peers if peer.name == contender)
    held = 4 * op.work(case).activations
    if device.type == "cpu" and plain and held > capacity(device) / 2:
        raise MemoryError(f"not tried: it could need {held / 2**30:,.1f} GiB")
