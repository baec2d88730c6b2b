"""The default backend takes the multi-SM kernel once the device has shown that it can."""

import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import nlm
from nlm.functional.recurrent import passes, self_check, stack
from nlm.kernels.recurrent import strategies, time_loop
from nlm.kernels.recurrent.strategies import MULTI_SM, PER_STEP, SINGLE_SM, strategy_of
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.events import Launch, listening
from nlm.kernels.runtime.gpus import TARGETS, simulate
from tests.contract.checks import check
from tests.contract.ops import FULL_LSTM, GRU, LSTM, traced

GPU = torch.cuda.is_available()
interpreted = pytest.mark.skipif(GPU, reason="it needs the interpreter")
SMALL = (3, 8, 12)  # two programs share the weight


@pytest.fixture
def checks(kernels, monkeypatch):
    """A fresh process on the default backend, whose layers are too large for one SM. Gives a mock
    that counts the self-checks."""
    plain = strategies.tiles_for
    monkeypatch.setattr(
        strategies,
        "tiles_for",
        lambda *args: [t for t in plain(*args) if strategy_of(t) != SINGLE_SM],
    )
    monkeypatch.setattr(stack, "chosen_backend", lambda *_: "auto")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_barred", set())
    monkeypatch.setattr(time_loop, "multi_sm_failures", {})
    monkeypatch.delenv(self_check.SWITCH, raising=False)
    monkeypatch.setattr(self_check, "STEPS", self_check.STEPS if GPU else 3)
    monkeypatch.setattr(self_check, "_fault_of", mock.Mock(wraps=self_check._fault_of))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "nlm's multi-SM")
        yield self_check._fault_of


def regimes_taken(kernels, op=LSTM, size=SMALL, dtype=torch.bfloat16):
    """Forward's and backward's. The results are held to float64."""
    with listening() as events:
        check(op, kernels, op.tensors(kernels, dtype, size))
    return [strategy_of(event.tile) for event in events if isinstance(event, tiles.Choice)]


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("op", [LSTM, FULL_LSTM], ids=["layers-lstm", "layers-full"])
def test_each_kernel_is_checked_once_and_then_runs(kernels, checks, op, dtype):
    op, (B, D, H) = op.given(bidirectional=False), (16, 8, 768) if GPU else SMALL
    for rows in (B, B - 1):
        assert regimes_taken(kernels, op, (rows, D, H), dtype) == [MULTI_SM, MULTI_SM]
        assert checks.call_count == 2


def test_neither_a_check_nor_a_tuned_tile_vouches_for_another_cell(kernels, checks, monkeypatch):
    shape = strategies.Shape("lstm", torch.bfloat16, "ieee", 3, 12, 12, 1, False, False)
    table = {shape.problem().key(): strategies.tiles_for(TARGETS["sm_90"], shape, False)[0]}
    monkeypatch.setattr(tiles, "tuned_for", lambda gpu: table)
    for count, op in enumerate((LSTM, GRU.given(bidirectional=False)), start=1):
        assert regimes_taken(kernels, op) == [MULTI_SM, MULTI_SM]
        assert checks.call_count == 2 * count


def test_the_check_leaves_no_trace_and_ignores_the_users_values(kernels, checks):
    layer = nlm.GRU(8, 12, device=kernels.device).requires_grad_(False)
    rows = [torch.full((length, 8), torch.nan, device=kernels.device) for length in (3, 2)]
    generators = (torch, torch.cuda) if GPU else (torch,)
    before = [each.get_rng_state() for each in generators]
    with listening() as events:
        layer(torch.nn.utils.rnn.pack_sequence(rows))
    assert checks.call_count == 1
    assert all(map(torch.equal, before, [each.get_rng_state() for each in generators]))
    assert [event.times for event in events if isinstance(event, Launch)] == [1]


@interpreted
@pytest.mark.parametrize("module, taken", [("forward", PER_STEP), ("backward", MULTI_SM)])
def test_a_broken_barrier_means_stepping_and_one_warning(
    kernels, checks, monkeypatch, module, taken
):
    monkeypatch.setattr(f"nlm.kernels.recurrent.{module}.wait", lambda _, group, due: due)
    with pytest.warns(UserWarning, match="results differ from the per-step") as caught:
        assert regimes_taken(kernels) == [taken, PER_STEP]
        assert regimes_taken(kernels, GRU) == [PER_STEP, PER_STEP]
    assert len(caught) == 1


def test_results_that_are_close_but_unsteady_fail(kernels, checks, monkeypatch):
    plain, calls = time_loop.recurrent_forward, iter(range(100))

    def unsteady(layer, saved, y, *rest):
        final = plain(layer, saved, y, *rest)
        if len(y[0]) == self_check.STEPS and layer.x.abs().max() <= 1:  # the made-up layer
            y[0, 0, 0] += 1e-7 * next(calls)
        return final

    monkeypatch.setattr(passes, "recurrent_forward", unsteady)
    with pytest.warns(UserWarning, match="from run to run"):
        assert regimes_taken(kernels, dtype=torch.float32) == [PER_STEP, PER_STEP]


def refusing(message):
    plain = time_loop.launch_steps

    def launch(phases, *rest):
        if phases[0].options.get("launch_cooperative_grid"):
            raise RuntimeError(f"Triton Error [CUDA]: {message}")
        plain(phases, *rest)

    return mock.patch.object(time_loop, "launch_steps", launch)


@pytest.mark.parametrize("setting", ["", "1"], ids=["in-the-check", "in-the-layer"])
def test_a_refused_launch_means_stepping_and_one_warning(kernels, checks, monkeypatch, setting):
    monkeypatch.setenv(self_check.SWITCH, setting)
    with refusing("too many blocks in cooperative launch"), pytest.warns(UserWarning) as caught:
        assert regimes_taken(kernels) + regimes_taken(kernels) == [PER_STEP] * 4
    assert len(caught) == 1 and "too many blocks" in str(caught[0].message)


def test_any_other_failure_of_a_launch_is_raised(kernels, checks):
    with refusing("an illegal memory access"), pytest.raises(RuntimeError, match="illegal"):
        regimes_taken(kernels)


@interpreted
@pytest.mark.parametrize("where", ["amd", "distributed"])
def test_where_it_is_opt_in(kernels, checks, monkeypatch, where):
    if where == "distributed":
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with simulate(TARGETS["gfx942" if where == "amd" else "sm_90"]):
        assert regimes_taken(kernels) == [PER_STEP, PER_STEP]
        monkeypatch.setenv(self_check.SWITCH, "1")
        assert regimes_taken(kernels) == [MULTI_SM, MULTI_SM]
    assert not checks.called


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_the_switch_turns_it_off(kernels, checks, monkeypatch, backend):
    monkeypatch.setattr(stack, "chosen_backend", lambda *_: backend)
    monkeypatch.setenv(self_check.SWITCH, "0")
    assert regimes_taken(kernels) == [PER_STEP, PER_STEP] and not checks.called
    monkeypatch.setenv(self_check.SWITCH, "yes")
    with pytest.raises(ValueError, match="NLM_MULTI_SM_RNN is 'yes', and must be 0, 1 or unset"):
        regimes_taken(kernels)


@pytest.mark.hardware
@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_layers_step_in_a_graph_that_is_captured_before_the_check(kernels, checks, monkeypatch):
    op = dataclasses.replace(LSTM, T=2)
    tensors = op.tensors(kernels, torch.bfloat16, SMALL)

    def taken():
        with listening() as events:
            op.formula()(**tensors)
        return [strategy_of(event.tile) for event in events if isinstance(event, tiles.Choice)]

    with monkeypatch.context() as patch:  # cuBLAS and the stepped kernel are warmed up
        patch.setenv(self_check.SWITCH, "0")
        taken()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert taken() == [PER_STEP]
    assert taken() == [MULTI_SM]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert taken() == [MULTI_SM]


@pytest.mark.hardware
@pytest.mark.parametrize(
    "name", ["slstm", *(pytest.param(n, marks=pytest.mark.slow) for n in ("spiking", "dreamer"))]
)
def test_a_traced_cell_is_checked_and_passes(kernels, checks, name):
    assert regimes_taken(kernels, traced(name), dtype=torch.float32) == [MULTI_SM, MULTI_SM]
    assert checks.call_count == 2


@interpreted
def test_a_traced_cell_that_fails_bars_only_its_own_kernel(kernels, checks, monkeypatch):
    monkeypatch.setattr("nlm.kernels.recurrent.forward.wait", lambda _, group, due: due)
    with pytest.warns(UserWarning, match="cannot be used for cell_.*results differ") as caught:
        for _ in range(2):
            assert regimes_taken(kernels, traced("ligru")) == [PER_STEP, MULTI_SM]
    assert len(caught) == 1 and checks.call_count == 2 and not time_loop.multi_sm_failures
