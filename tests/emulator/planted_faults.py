"""The emulator can fail: spoil a kernel's PTX, and it names the fault.

Most of these would still give the right values, here and in most runs on hardware.
test_emulated.py runs this file, with line information switched on.
"""

import re
from pathlib import Path

import pytest
import torch

from nlm.kernels.recurrent.grid_barrier import MAX_POLLS
from nlm.kernels.recurrent.strategies import MULTI_SM
from tests.contract import ops
from tests.contract.checks import check
from tests.emulator import driver
from tests.emulator.decoding import UnknownInstruction
from tests.emulator.races import Fault, GridHistory

KERNELS = Path(__file__).parents[2] / "kernels"


def barrier_in(file, comment):
    """The pattern of the `tl.debug_barrier()` that has this comment."""
    lines = (KERNELS / file).read_text(encoding="utf-8").splitlines()
    [number] = [n for n, line in enumerate(lines, start=1) if f"barrier()  # {comment}" in line]
    return rf"(?<=// {Path(file).name}:{number}:)\d+.*\n(\s*bar\.sync\s+0;)+"


def rescaled(route):
    tensors = ops.LOSS.tensors(route, torch.bfloat16, (2, 16, 700))
    tensors["linear_bias"][-1] = 70
    check(ops.LOSS, route, tensors)


def calling(op, size):
    return lambda route: check(op, route, op.tensors(route, torch.bfloat16, size))


topk = calling(ops.TOPK, (2, 16, 1000))
loss = calling(ops.LOSS, (131, 264, 136))  # it takes TMA and wgmma
layer = calling(ops.LSTM.under(MULTI_SM), (5, 8, 16))
ARRIVAL = r"@%p\d+ (atom|red)\S*\.release[^;]*;"

# The call, its kernel, what is replaced and by what, and what the emulator must say.
FAULTS = {
    "top-k's barrier": (
        topk, "nlm_topk", {barrier_in("head/topk.py", "other threads"): "\n"},
        "read-after-write race in global memory",
    ),
    "combine's barrier": (
        rescaled, "nlm_combine", {barrier_in("head/combine.py", "another thread"): "\n"},
        "write-after-write race in global memory",
    ),
    "barrier before a release": (
        layer, "nlm_recurrent_forward",
        {barrier_in("recurrent/grid_barrier.py", "one thread adds"): "\n"}, "race between CTAs",
    ),
    "release": (layer, "nlm_recurrent_forward", {r"\.release": ".relaxed"}, "race between CTAs"),
    "acquire": (layer, "nlm_recurrent_backward", {r"\.acquire": ".relaxed"}, "race between CTAs"),
    "arrival": (layer, "nlm_recurrent_forward", {ARRIVAL: ""}, "deadlock"),
    "every barrier": (loss, "nlm_combine", {r"bar\.sync\s+0;": ""}, "race in shared memory"),
    "load's mask": (
        layer, "nlm_recurrent_forward", {r"@%p\d+ (?=ld\.global\.cg)": ""}, "out of bounds",
    ),
    "alignment": (
        layer, "nlm_recurrent_forward", {r"(st\.global.*\+) 0 \]": r"\1 1 ]"}, "misaligned address",
    ),
    "proxy fence": (loss, "nlm_exponentials", {r"fence\.proxy[^;]*;": ""}, "no proxy fence"),
    "wait for a TMA store": (
        loss, "nlm_exponentials", {r"cp\.async\.bulk\.wait_group[^;]*;": ""},
        "write under an asynchronous read",
    ),
    "wait for a TMA load": (
        loss, "nlm_exponentials", {r"mbarrier\.try_wait[^;]*;[^;]*;": ""}, "a copy in flight",
    ),
    "wait for cp.async": (
        loss, "nlm_target_logits", {r"cp\.async\.wait_group[^;]*;": ""}, "a copy in flight",
    ),
}  # fmt: skip


def plant(monkeypatch, kernel, changes):
    def spoilt(compiled):
        ptx = compiled.asm["ptx"]
        for pattern, replacement in changes.items() if compiled.name == kernel else ():
            ptx, count = re.subn(pattern, replacement, ptx)
            assert count, f"{kernel} has no {pattern}"
        return ptx

    monkeypatch.setattr(driver, "ptx_of", spoilt)


@pytest.mark.parametrize("call", [topk, rescaled, loss, layer])
def test_the_calls_are_sound(kernels, call):
    call(kernels)


@pytest.mark.parametrize("call, kernel, changes, symptom", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(kernels, monkeypatch, call, kernel, changes, symptom):
    plant(monkeypatch, kernel, changes)
    with pytest.raises(Fault, match=f"{symptom}.*{kernel}"):
        call(kernels)


@pytest.mark.parametrize("kernel", ["nlm_recurrent_forward", "nlm_recurrent_backward"])
def test_a_poll_that_is_never_answered_gives_up_and_asserts(kernels, monkeypatch, kernel):
    for name in ("check_read", "check_write"):  # after giving up, it races to its end
        monkeypatch.setattr(GridHistory, name, lambda *_: None)
    most = "|".join(str(MAX_POLLS.value + offset) for offset in (0, -1))
    plant(monkeypatch, kernel, {ARRIVAL: "", rf"(setp.*, )({most});": r"\g<1>20;"})
    with pytest.raises(Fault, match="assertion failed.*gave up.*NLM_MULTI_SM_RNN=0"):
        layer(kernels)


@pytest.mark.parametrize("opcode", ["testp.finite.f32", "add.sat.s32"])
def test_an_unknown_opcode_or_modifier_is_an_error_even_if_never_reached(
    kernels, monkeypatch, opcode
):
    plant(monkeypatch, "nlm_topk", {r"\bret;": f"ret; {opcode} %r1, %r1, %r1;"})
    with pytest.raises(UnknownInstruction, match=opcode):
        topk(kernels)
