"""Every cell and option gives the right result in every strategy, and the multi-SM one cannot
hang."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import nlm
from nlm.kernels.recurrent import strategies, time_loop
from nlm.kernels.recurrent.operands import STRATEGIES, SequenceInfo, Weights
from nlm.kernels.recurrent.strategies import (
    MULTI_SM,
    PER_STEP,
    SINGLE_SM,
    Shape,
    strategy_of,
)
from nlm.kernels.runtime import launch, tiles
from nlm.kernels.runtime.gpus import TARGETS, gpu_of, simulate
from nlm.kernels.runtime.schedule import shuffled
from tests.contract.checks import assert_same_bits, check, leaves, run
from tests.contract.ops import FULL_LSTM, GRU, LSTM, RNN, each

GPU = torch.cuda.is_available()
H100 = TARGETS["sm_90"]
interpreted = pytest.mark.skipif(GPU, reason="it needs the interpreter")
SMALL = (5, 8, 19)  # three programs share a split weight
KINDS = {
    "layers-relu": dataclasses.replace(RNN, function="relu", options={}),
    "layers-lstm": LSTM,
    "layers-gru": GRU.given(zoneout=(0.25, 0.0)),
    "layers-gru-normalised": GRU.given(layer_norm=True, bidirectional=False),
    "layers-projected": LSTM.given(proj_size=True),
    "layers-full": FULL_LSTM,
}


def shape(cell, B, H, dtype=torch.bfloat16):
    return Shape(cell, dtype, "ieee", B, H, H, 1, False, False)


def best(gpu, shape):
    return strategies.tiles_for(gpu, shape, False)[0]


@each(KINDS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_option_in_every_strategy(op, kernels, strategy):
    dtype = torch.float32 if op.function == "relu" or op is FULL_LSTM else torch.bfloat16
    check(op.under(strategy), kernels, op.tensors(kernels, dtype, SMALL))
    if not GPU:  # where a launch that was prepared does not pass through Triton's `run`
        assert (kernels.launched.count("nlm_recurrent_forward") == 1) == (strategy != PER_STEP)


def every_tile():
    gpus = [gpu_of(torch.device("cuda", 0))] if GPU else TARGETS.values()
    found = {
        (tile.block_m, tile.block_n, tile.split_k, tile.persistent): (tile, cell)
        for cell in ("tanh", "lstm")
        for gpu in gpus
        for tile in strategies.candidates(gpu, shape(cell, 20, 200))
        if strategy_of(tile) != SINGLE_SM
    }
    return pytest.mark.parametrize("tile, cell", found.values(), ids=map(str, found))


@every_tile()
def test_layers_on_every_tile(kernels, tile, cell):
    op = dataclasses.replace(LSTM, function=cell, T=2, most=(99, 999))
    with mock.patch.object(strategies, "tiles_for", lambda *_: [tile]):
        check(
            op,
            kernels,
            op.tensors(kernels, torch.bfloat16, (tile.block_m + 1, 8, tile.block_n + 3)),
        )


@pytest.mark.parametrize("strategy", [MULTI_SM, PER_STEP])
def test_layers_deeper_than_a_chunk(kernels, strategy):
    """More chunks than are in flight at once, and a last one that is partly empty."""
    tile = tiles.Tile(
        16, 32, 32, num_warps=2, num_stages=1, split_k=2, persistent=int(strategy == MULTI_SM)
    )
    op = dataclasses.replace(LSTM, T=2, most=(3, 70))
    with mock.patch.object(strategies, "tiles_for", lambda *_: [tile]):
        check(op, kernels, op.tensors(kernels, torch.bfloat16))


def test_a_layer_that_leaves_little_shared_memory(kernels):
    tile = tiles.Tile(16, 32, 32, num_warps=2, num_stages=1, split_k=2, persistent=1)
    op = dataclasses.replace(GRU, T=2, most=(3, 70))
    with (
        mock.patch.object(strategies, "tiles_for", lambda *_: [tile]),
        mock.patch.object(strategies, "_spare_bytes", lambda *_: 3 * 1024),
    ):
        shape = Shape("gru", torch.bfloat16, "ieee", 3, 70, 70, 1, False, True)
        [config] = strategies.launches(H100, shape, tile, False)
        assert (config.recurrence.staged, config.recurrence.merges_gates) == (2, False)
        check(op, kernels, op.tensors(kernels, torch.bfloat16))


@pytest.mark.hardware
@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("B, H", [(16, 768), (64, 1024), (20, 1500), (300, 200)])
@each({"layers-lstm": LSTM, "layers-full": FULL_LSTM})
def test_the_grid_barrier_is_ordered_on_hardware(op, kernels, B, H):
    """A stale read shows as bits that differ between runs."""
    op = dataclasses.replace(op, T=200)
    tensors = op.tensors(kernels, torch.bfloat16, (B, 64, H), spread=0.5)
    for name in tensors:
        if name.startswith("gain"):  # near 1, so long a sequence is chaotic, and no bound holds
            tensors[name] *= 0.15
    first, *others = (run(op.formula(), leaves(tensors)) for _ in range(3))
    for other in others:
        assert_same_bits(first, other)
    assert_same_bits(first, check(op, kernels, tensors))


@interpreted
@each({"layers-lstm": LSTM, "layers-full": FULL_LSTM.given(bidirectional=False)})
def test_a_multi_sm_layer_gives_the_same_bits_under_any_schedule(op, kernels):
    tensors, results = op.tensors(kernels, size=SMALL), []
    for seed in range(1, 4):
        with shuffled(seed):
            results.append(check(op.under(MULTI_SM), kernels, tensors))
        assert_same_bits(results[0], results[-1])


@interpreted
@pytest.mark.parametrize("module", ["forward", "backward"])
def test_a_multi_sm_layer_is_wrong_without_its_barrier(kernels, monkeypatch, module):
    monkeypatch.setattr(f"nlm.kernels.recurrent.{module}.wait", lambda _, group, due: due)
    with pytest.raises(AssertionError, match="is off by"):
        check(LSTM.under(MULTI_SM), kernels, LSTM.tensors(kernels, size=SMALL))


@interpreted
def test_a_barrier_that_nobody_passes_is_reported(kernels, monkeypatch):
    monkeypatch.setattr("nlm.kernels.recurrent.forward.arrive", lambda _, group, due, n: due + n)
    with pytest.raises(Exception, match="deadlock"):
        check(LSTM.under(MULTI_SM), kernels, LSTM.tensors(kernels, size=SMALL))


@interpreted
@pytest.mark.parametrize("sms, launches", [(2, 1), (1, 2)])
def test_groups_that_do_not_fit_together_take_turns(kernels, sms, launches):
    """Two directions, each a group of two programs."""
    with simulate(H100._replace(num_sms=2 * sms)):
        check(GRU.under(MULTI_SM), kernels, GRU.tensors(kernels, size=(5, 8, 16)))
    assert kernels.launched.count("nlm_recurrent_forward") == launches


@pytest.mark.parametrize("gpu", TARGETS.values(), ids=TARGETS)
def test_no_tile_has_a_program_wait_for_one_that_is_not_resident(gpu):
    for B in (1, 17, 64, 500):
        for H in (1, 30, 128, 200, 768, 1500, 3000, 9000):
            layer = shape("lstm", B, H)
            choices = strategies.candidates(gpu, layer)
            assert strategy_of(choices[-1]) == PER_STEP
            for tile in (tile for tile in choices if strategy_of(tile) == MULTI_SM):
                programs = strategies.groups_at_once(gpu, layer, tile) * layer.group_size(tile)
                assert 0 < programs <= gpu.num_sms


def test_the_strategy_follows_the_devices_limits():
    sizes = (128, 768, 1500, 4096)
    assert [strategy_of(best(H100, shape("lstm", 16, H))) for H in sizes] == [
        SINGLE_SM, MULTI_SM, MULTI_SM, PER_STEP
    ]  # fmt: skip
    assert [strategy_of(best(TARGETS["sm_86"], shape("lstm", 16, H))) for H in sizes] == [
        MULTI_SM, PER_STEP, PER_STEP, PER_STEP
    ]  # fmt: skip
    few = H100._replace(num_sms=16)
    assert strategy_of(best(few, shape("lstm", 16, 768))) == PER_STEP


@interpreted
def test_a_tile_that_compiles_too_large_gives_way_to_the_next(kernels, monkeypatch):
    def shared_memory(prepared):
        return 2**20 * prepared.args[-1].persistent

    monkeypatch.setattr(launch.CompiledLaunch, "shared_memory", property(shared_memory))
    check(LSTM, kernels, LSTM.tensors(kernels, size=SMALL))
    assert kernels.launched.count("nlm_recurrent_forward") == LSTM.T


def test_a_compiled_launch_gets_every_argument_in_order_and_tensors_as_addresses():
    a, b = torch.ones(2, 3)
    kept = launch.CompiledLaunch(SimpleNamespace(), torch.device("cpu"), (0,), a, (b, None), 5)
    kept.compiled = {(7, 1, 1): (launcher := mock.Mock())}
    launch.launch_steps([kept], 7, [(0,), (1,)])
    rest = (a.data_ptr(), (b.data_ptr(), None), 5)
    assert launcher.call_args_list == [mock.call(step, *rest) for step in (0, 1)]


@interpreted
@pytest.mark.parametrize("batch_first", [False, True])
def test_layers_with_offsets_past_32_bits(kernels, batch_first):
    """Only the last group runs, so the rest of the memory is never touched."""
    B, T, H = 2**26 + 16, 2, 16
    rnn, x = nlm.RNN(H, H, bias=False, batch_first=batch_first).half(), torch.randn(T, 16, H).half()
    rnn.weight_ih_l0.data = torch.eye(H).half()
    z, y = (torch.empty(B * T, H, dtype=torch.float16) for _ in range(2))

    def last_rows(tokens):
        return (
            tokens.view(B, T, H)[-16:].transpose(0, 1)
            if batch_first
            else tokens.view(T, B, H)[:, -16:]
        )

    last_rows(z).copy_(x)
    h = torch.empty(1, B, H, dtype=torch.float16)
    weights = Weights(*[rnn.weight_hh_l0.data[None]] * 2, *[None] * 7)
    tokens = y.view(B, T, H) if batch_first else y.view(T, B, H)
    layer = time_loop.Layer(
        tokens, h, None, weights, SequenceInfo(*[None] * 5), "tanh", batch_first
    )

    def last_group(phases, programs, rounds):
        launch.launch_steps(phases, 1, [(0, programs - 1)])

    with (
        mock.patch.object(time_loop, "launch_steps", last_group),
        mock.patch("torch.Tensor.copy_"),
    ):
        time_loop.recurrent_forward(
            layer, time_loop.Saved(z[None], *[None] * 4), y, None, lambda route: True
        )
    rnn.batch_first = False
    torch.testing.assert_close(last_rows(y), rnn(x)[0])
