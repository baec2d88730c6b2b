"""Layers with too little parallel work for their usual kernels: one token, or a small weight."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nlm
from nlm.kernels.recurrent import step, tiling
from nlm.kernels.recurrent.grouped_gemm import Gemm, layer_gemm
from nlm.kernels.runtime.events import Launch, listening
from nlm.kernels.runtime.gpus import TARGETS
from tests.contract import ops
from tests.contract.checks import assert_same_bits, check, compare, guarded_allocations, leaves, run

LSTM = dataclasses.replace(ops.LSTM, kernel="nlm_step", T=1)
ONE_TOKEN = {
    "rnn-stacked": dataclasses.replace(LSTM, function="tanh").given(num_layers=2),
    "gru-resets": dataclasses.replace(LSTM, function="gru", marks=("resets",)),
    "lstm": LSTM,
    "lstm-both-ways": LSTM.given(num_layers=2, bidirectional=True),
}


@pytest.fixture
def precision(request):
    def set_precision(matmul, rnn):
        for setting, value in (
            (torch.backends.cuda.matmul, matmul),
            (torch.backends.cudnn.rnn, rnn),
        ):
            before = setting.fp32_precision
            request.addfinalizer(lambda s=setting, v=before: setattr(s, "fp32_precision", v))
            setting.fp32_precision = value

    return set_precision


@ops.each(ONE_TOKEN)
@ops.each_dtype("float32", "bfloat16")
def test_one_token_takes_the_step_kernel(op, kernels, dtype):
    tensors = op.tensors(kernels, dtype)
    check(op, kernels, tensors)
    assert kernels.launched.count("nlm_step") == len(tensors["hx"])
    assert "nlm_recurrent_forward" not in kernels.launched


@pytest.mark.parametrize("option", ops.EVERY_OPTION)
def test_an_option_that_the_step_lacks_takes_the_time_loop(kernels, option):
    op = dataclasses.replace(ops.LSTM, T=1).given(**{option: ops.EVERY_OPTION[option]})
    check(op, kernels, op.tensors(kernels))


def test_one_token_under_autocast_and_compiled(kernels):
    narrow = LSTM.tensors(kernels, torch.bfloat16)
    tensors, cast = (
        leaves(narrow, dtype=torch.float32),
        torch.autocast(kernels.device, torch.bfloat16),
    )
    results = run(cast(LSTM.formula()), tensors)
    compare(LSTM, narrow, results)
    torch.compiler.reset()
    compiled = torch.compile(LSTM.formula(), backend="aot_eager", fullgraph=True)
    assert_same_bits(run(cast(compiled), tensors), results)
    assert "nlm_recurrent_forward" not in kernels.launched


def test_one_token_is_two_launches_and_its_output_is_not_its_state(kernels, monkeypatch):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launches.extend([] if op.is_view or "empty" in op.name() else [op.name()])
            return op(*args, **(kwargs or {}))

    like, launches = dict(device="meta", dtype=torch.bfloat16), []
    lstm, (x, h, c) = nlm.LSTM(64, 64, **like), torch.empty(3, 1, 16, 64, **like)
    monkeypatch.setattr("nlm.functional.wiring.traced", lambda: False)
    with torch.no_grad(), listening() as events, Copies():
        output, (h, _) = lstm(x, (h, c))
    assert [event.kernel for event in events if isinstance(event, Launch)] == ["nlm_step"]
    assert launches == ["aten::stack"] and output.untyped_storage() is not h.untyped_storage()


@pytest.mark.parametrize("matmul, rnn", [("ieee", "tf32"), ("tf32", "ieee")])
def test_one_token_follows_the_layers_setting_for_tf32(kernels, precision, matmul, rnn):
    precision(matmul, rnn)
    with (
        mock.patch.object(tiling, "MatmulConfig", wraps=tiling.MatmulConfig) as forward,
        mock.patch.object(step, "grouped_gemm", wraps=step.grouped_gemm) as backward,
    ):
        run(LSTM.formula(), leaves(LSTM.tensors(kernels)))
    assert forward.call_args.args[-1] == backward.call_args.args[-1] == rnn


@pytest.mark.parametrize("matmul, rnn", [("ieee", "tf32"), ("tf32", "ieee")])
def test_a_small_weights_gradient_fills_the_gpu(kernels, precision, matmul, rnn):
    precision(matmul, rnn)
    with listening() as events:
        nlm.LSTM(64, 64, device="meta")(torch.empty(128, 256, 64, device="meta"))[
            0
        ].sum().backward()
    gemms = [e.programs for e in events if isinstance(e, Launch) and e.kernel == "nlm_grouped_gemm"]
    assert len(gemms) == 3 and min(gemms) >= TARGETS["sm_90"].num_sms


@pytest.mark.parametrize("K", [0, 511, 512, 1031])
def test_split_k_is_right_and_repeats(kernels, precision, K):
    precision("tf32", "ieee")
    a, b = torch.randn(K, 70, device=kernels.device).T, torch.randn(K, 9, device=kernels.device)
    results = []
    for _ in range(2):
        with guarded_allocations(), listening() as events:
            results.append(torch.empty(70, 12, device=a.device)[:, :9])
            layer_gemm(Gemm(a, b, results[-1]))
    assert [event.programs for event in events] == [2 * {0: 1, 511: 2, 512: 2, 1031: 4}[K]]
    assert torch.equal(*results)
    torch.testing.assert_close(results[0].double(), a.double() @ b.double(), rtol=0, atol=1e-4)
