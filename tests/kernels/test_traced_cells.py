"""A traced cell's kernels give what its function gives in a float64 loop, in every strategy."""

import dataclasses

import pytest
import torch

import nlm
from nlm.kernels.recurrent.operands import MULTI_SM, PER_STEP, SINGLE_SM, STRATEGIES
from nlm.kernels.runtime.events import Launch, RouteChoice, listening
from tests.contract import test_citizenship as citizenship
from tests.contract.checks import check
from tests.contract.ops import each, each_dtype, traced
from tests.layers import cells

SMALL = (5, 8, 18)  # three programs share a weight, and two a head's


LITERATURE = {
    name: traced(name) for name in ("ligru", "coupled", "peephole", "slstm", "spiking", "dreamer")
}
LITERATURE["slstm-heads"] = traced("slstm", heads=2)
# Heads meet separate gates, a sum over all units, and an h that does not start at zero.
CORNERS = {f"{name}-heads": traced(name, heads=2) for name in ("gru", "from-ones")}
CORNERS["from-ones"] = traced("from-ones")
QUICK = {
    ("peephole", PER_STEP),
    ("slstm-heads", MULTI_SM),
    ("spiking", SINGLE_SM),
    ("from-ones", SINGLE_SM),
    ("from-ones-heads", MULTI_SM),
}


def every_cell_and_strategy():
    """One SM cannot sum over heads that others hold."""
    return [
        pytest.param(op, way, id=f"{name}-{way}", marks=[pytest.mark.slow][(name, way) in QUICK :])
        for name, op in (LITERATURE | CORNERS).items()
        for way in STRATEGIES
        if (name, way) != ("from-ones-heads", SINGLE_SM)
    ]


@pytest.mark.parametrize("op, strategy", every_cell_and_strategy())
def test_each_cell_in_each_strategy(op, kernels, strategy):
    op = op.given(bidirectional=strategy == SINGLE_SM).under(strategy)
    check(op, kernels, op.tensors(kernels, size=SMALL))
    assert "nlm_recurrent_backward" in kernels.launched or kernels.device == "cuda"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [MULTI_SM, PER_STEP])
@pytest.mark.parametrize("name", ["slstm", "dreamer"])
def test_heads_in_both_directions_and_several_tiles_of_the_batch(kernels, name, strategy):
    op = traced(name, heads=2, T=2).given(bidirectional=True).under(strategy)
    check(op, kernels, op.tensors(kernels, size=(17, 8, 18)))


@each(LITERATURE | CORNERS)
@each_dtype("float32", "bfloat16")
def test_each_cell_on_the_fallback(op, fallback, dtype):
    op = op.given(bidirectional=True, num_layers=1 + (dtype == torch.float32))
    check(op, fallback, op.tensors(fallback, dtype, SMALL))


@pytest.mark.slow
@each(LITERATURE)
@each_dtype("bfloat16", "float16")
def test_each_cell_in_16_bits(op, kernels, dtype):
    check(op, kernels, op.tensors(kernels, dtype, SMALL))


@each({name: (LITERATURE | CORNERS)[name] for name in ("slstm-heads", "gru-heads", "from-ones")})
def test_one_token_is_one_launch(op, kernels):
    op = dataclasses.replace(op, T=1, marks=("resets",), kernel="nlm_step")
    tensors = op.tensors(kernels, size=SMALL)
    tensors["resets"][1] = True
    check(op, kernels, tensors)
    assert kernels.launched == ["nlm_step", "nlm_step_gradients", "nlm_grouped_gemm"]


def launches(layer, T):
    with listening() as events:
        layer(torch.empty(T, 16, layer.input_size, device="meta"))[0].sum().backward()
    return [(event.kernel, event.times) for event in events if isinstance(event, Launch)]


@pytest.mark.parametrize("H", [64, 512])
def test_a_traced_lstm_has_the_launches_of_ours_at_any_length(kernels, H):
    traced = nlm.Recurrent(cells.cell("lstm"), H, H, device="meta")
    wanted = [("nlm_recurrent_forward", 1), ("nlm_recurrent_backward", 1)]
    assert launches(traced, 2) == launches(traced, 1000) == wanted
    assert launches(nlm.LSTM(H, H, device="meta"), 1000) == wanted


def test_a_row_too_wide_for_one_program_takes_the_time_loop(kernels):
    layer = nlm.Recurrent(cells.cell("dreamer"), 8, 257, device="meta")
    assert launches(layer, 1) == [("nlm_recurrent_forward", 1), ("nlm_recurrent_backward", 1)]


def test_no_zero_block_is_multiplied(kernels):
    """Four heads are four groups, each with the reduction of a layer a quarter the size."""

    def route(H, heads):
        layer = nlm.SLSTM(8, H, heads=heads, device="meta", dtype=torch.bfloat16)
        with listening() as events:
            layer(torch.empty(2, 16, 8, device="meta", dtype=torch.bfloat16))
        [route] = (event.route for event in events if isinstance(event, RouteChoice))
        return route.groups, route.strategy, route.launches[0][0].recurrence

    (groups, *of_heads), (one, *of_small) = route(512, 4), route(128, 1)
    assert groups == 4 * one and of_heads == of_small and of_heads[1].K == 128


@pytest.mark.slow
@pytest.mark.parametrize("T", [1, 3])
def test_a_traced_layer_is_a_good_citizen(route, T):
    op = traced("peephole", heads=3, T=T, marks=("resets",))
    op = dataclasses.replace(op, kernel="nlm_step") if T == 1 else op
    citizenship.test_autocast(op, route, torch.bfloat16, backward_inside=False)
    route.launched.clear()
    citizenship.test_registered_ops_pass_opcheck(op, route, None)
    citizenship.test_activation_checkpointing(op, route, reentrant=False)
    citizenship.test_meta_tensors(op, route)
    citizenship.test_inference_mode(op, route)
