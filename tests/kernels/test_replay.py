"""From a signature's third call on, a tape stands in for the Python that decides it."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nlm
from nlm import functional as F
from nlm.functional import replay
from nlm.functional.head import tokens
from nlm.kernels.recurrent.strategies import MULTI_SM, PER_STEP
from nlm.kernels.runtime import tape, tiles
from tests.contract import ops
from tests.contract.checks import assert_same_bits, leaves, run

pytestmark = pytest.mark.hardware
GPU = torch.cuda.is_available()
SIZE = (131, 72, 131) if GPU else (5, 8, 19)  # the first takes TMA
OPS = ops.FUNCTIONS | {
    "loss-chunks": ops.LOSSES["loss-chunks"],
    "loss-recompute": ops.LOSSES["loss-recompute"],
    "loss-smooth": ops.SMOOTH,
    "layers-multi-SM": ops.LSTM.under(MULTI_SM),
    "layers-per-step": ops.LSTM.under(PER_STEP),
}


@pytest.fixture
def replays(kernels, monkeypatch):
    """Switches tapes on as a GPU has them, and lists each use of one."""
    used, make = [], tape.Recorder.tape

    def counted(recorder, result):
        made = make(recorder, result)
        return made and (lambda *tensors: used.append(made) or made(*tensors))

    monkeypatch.setattr(tape.Recorder, "tape", counted)
    monkeypatch.setattr(tape, "tapes", {})
    monkeypatch.setattr(replay, "DEVICES", {kernels.device})
    monkeypatch.setattr(tokens, "may_drop", lambda *_: False)
    if not GPU:  # where values are read at once to name a bad one

        def check_values(name, values, valid, needs, error=None):
            torch._assert_async(valid.all(), f"{name} {needs}")

        for module in ("head.tokens", "head.sampling", "recurrent.sequences", "mixing.linear"):
            monkeypatch.setattr(f"nlm.functional.{module}.check_values", check_values)
        monkeypatch.setattr("nlm.functional.head.loss_op.kernels_can_assert", lambda _: True)
    return used


@ops.each(OPS)
@pytest.mark.parametrize("trained", [False, True], ids=["inference", "training"])
def test_a_replay_on_new_values_has_the_bits_of_a_plain_call(op, kernels, replays, trained):
    def results(tensors):
        with op.planning():
            return run(op.formula(), leaves(tensors, () if trained else set(tensors)))

    for _ in range(replay.RECORDED_CALL):
        results(op.tensors(kernels, torch.bfloat16, SIZE))
    assert not replays
    first, second = (op.tensors(kernels, torch.bfloat16, SIZE) for _ in range(2))
    replayed, _ = results(first), results(second)
    assert len(replays) >= 2 * (1 + trained)
    with tape.suspended():
        assert_same_bits(replayed, results(first))


@pytest.mark.parametrize("filters", [{}, {"top_k": 9, "top_p": 0.9}], ids=["plain", "filtered"])
def test_a_replayed_sample_follows_the_random_state(kernels, replays, filters):
    tensors = ops.TOPK.tensors(kernels, size=(6, 8, 70), spread=0.5)

    def draws():
        torch.manual_seed(1)
        return [tuple(F.linear_sample(**tensors, **filters).tokens.tolist()) for _ in range(4)]

    found = draws()
    with tape.suspended():
        assert found == draws() and len(set(found)) == 4 and len(replays) == 2


def test_a_tensor_that_was_given_twice_need_not_be_again(kernels, replays):
    cell = nlm.GRUCell(8, 8, device=kernels.device).requires_grad_(False)
    x, h = torch.randn(2, 2, 8, device=kernels.device)
    wanted = cell(x, h)
    cell(x, x)
    assert torch.equal(cell(x, h), wanted) and len(replays) == 1


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def setting(module, name, value):
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


MATMUL = torch.backends.cuda.matmul
CHANGES = {
    "shape": lambda x: {"input": x[:2]},
    "stride": lambda x: {"input": x.T.contiguous().T},
    "alignment": lambda x: {"input": misaligned(x)},
    "dtype": lambda x: {"input": x.half(), "linear_weight": x.new_ones(19, 8).half()},
    "gradient": lambda x: {"input": x.clone().requires_grad_()},
    "budget": lambda x: {"memory_budget": "1GiB"},
    "option": lambda x: {"temperature": 2.0},
    "backend": lambda x: nlm.backend("auto"),
    "autocast": lambda x: torch.autocast(x.device.type, torch.bfloat16),
    "TF32": lambda x: setting(MATMUL, "fp32_precision", "tf32"),
    "cuDNN's TF32": lambda x: setting(torch.backends.cudnn.rnn, "fp32_precision", "tf32"),
    "float16 sums": lambda x: setting(MATMUL, "allow_fp16_accumulation", True),
    "tuned table": lambda x: tiles.forget_tables() or {},
    "forced tile": lambda x: tiles.force(tiles.Tile(16, 64, 32, 4, 2)),
    "dispatch mode": lambda x: Watching(),
    "profiler": lambda x: torch.autograd.profiler.profile(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_signature_is_noticed(kernels, replays, monkeypatch, change):
    monkeypatch.setattr("nlm.functional.head.driver.takes_kernels", lambda *_, **__: True)
    tensors = ops.SOFTMAX.tensors(kernels, size=(5, 8, 19))
    del tensors["linear_bias"]
    for _ in range(3):
        F.linear_softmax(**tensors)
    assert len(replays) == 1
    changed = change(tensors["input"])
    with contextlib.nullcontext() if isinstance(changed, dict) else changed:
        F.linear_softmax(**tensors | (changed if isinstance(changed, dict) else {}))
    assert len(replays) == 1


def test_grad_mode_and_the_multi_sm_switch_are_noticed(kernels, replays, monkeypatch):
    cell, layer = (kind(8, 8, device=kernels.device) for kind in (nlm.GRUCell, nlm.GRU))
    x = torch.ones(2, 8, device=kernels.device)
    with torch.no_grad():
        for _ in range(3):
            cell(x), layer(x)
        monkeypatch.setenv("NLM_MULTI_SM_RNN", "0")
        layer(x)
    assert cell(x).requires_grad and len(replays) == 2


def test_an_equal_value_of_another_type_is_still_refused(kernels, replays):
    tensors = ops.TOPK.tensors(kernels, size=(2, 8, 19))
    for _ in range(3):
        F.linear_sample(**tensors, top_k=1)
    with pytest.raises(TypeError, match="top_k is True"):
        F.linear_sample(**tensors, top_k=True)


def test_a_replay_under_autocast_keeps_its_dtypes(kernels, replays):
    tensors = ops.LSTM_STEP.tensors(kernels, size=(2, 8, 19))
    with torch.autocast(kernels.device, torch.bfloat16):
        first, _, third = (run(ops.LSTM_STEP.formula(), tensors) for _ in range(3))
    assert len(replays) == 1
    assert_same_bits(first, third)


def scaled(x, scale):
    from nlm.kernels.head.scale_rows import scale_rows

    scale_rows(x, scale, out := torch.empty_like(x))
    return out


@pytest.mark.parametrize(
    "scale_of",
    [
        lambda x, outside: x.new_full((2,), float(x.sum())),
        lambda x, outside: x.new_full((2,), len(x.nonzero())),
        lambda x, outside: outside,
    ],
    ids=["a value", "a shape from values", "a tensor from outside"],
)
def test_a_call_that_reads_more_than_its_signature_has_no_tape(kernels, replays, scale_of):
    x = torch.ones(2, 2, device=kernels.device)
    function = replay.replayed(lambda x: scaled(x, scale_of(x, outside)))
    outside = x[0]
    for _ in range(4):
        function(x)
    assert not replays


def test_a_tape_frees_each_tensor_after_its_last_use_and_holds_none(kernels, replays):
    alive, peak = weakref.WeakSet(), []

    def function(x):
        for _ in range(5):
            x = scaled(x, x[:, 0].contiguous())
        return x

    def watched(*args, **options):
        gc.collect()  # the interpreter leaves cycles
        alive.update(each.untyped_storage() for each in args if torch.is_tensor(each))
        peak.append(len(alive))
        return start(*args, **options)

    from nlm.kernels.runtime.launch import _start as start

    taped = replay.replayed(function)
    with mock.patch("nlm.kernels.runtime.launch._start", watched):
        for _ in range(3):
            taped(torch.ones(2, 2, device=kernels.device))
    gc.collect()
    assert len(replays) == 1 and max(peak) <= 4 and not alive


def test_the_cache_is_bounded(kernels, replays, monkeypatch):
    monkeypatch.setattr(tape, "MAX_TAPES", 4)
    function = replay.replayed(torch.neg)
    for size in range(20):
        function(torch.ones(size, device=kernels.device))
        assert 0 < len(tape.tapes) <= 4


@pytest.mark.parametrize(
    "op, trained, launches, aten",
    [(ops.LSTM_STEP, False, 1, 0), (ops.LSTM_STEP, True, 3, 0), (ops.LOSS, True, 8, 3)],
    ids=["step", "step-trained", "loss"],
)
def test_the_count_of_launches_and_of_pytorchs_kernels(
    kernels, replays, op, trained, launches, aten
):
    """Allocations and views start no kernel, and are left out."""
    counted, dispatch = [], tape.Recorder.__torch_dispatch__

    def counting(recorder, function, *rest, **options):
        if not (recorder.paused or function.is_view or "empty" in function.__name__):
            counted.append(function.__name__)
        return dispatch(recorder, function, *rest, **options)

    tensors = op.tensors(kernels, torch.float32, (8, 8, 16))
    tensors.pop("resets", None)
    with mock.patch.object(tape.Recorder, "__torch_dispatch__", counting):
        for _ in range(replay.RECORDED_CALL):
            kernels.launched.clear()
            run(op.formula(), leaves(tensors, () if trained else set(tensors)))
    assert (len(kernels.launched), len(counted)) == (launches, aten), counted
