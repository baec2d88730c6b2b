"""Every kernel's compiled code, on each tile that the emulated GPU can take, against float64.

test_emulated.py runs this file. To run it alone: NLM_EMULATE=sm_90 pytest tests/emulator/cases.py

Shapes are a little more than a tile in every direction, and deeper than the tile's pipeline.
"""

import dataclasses
import os
from functools import partial
from unittest import mock

import pytest
import torch

from nlm import functional
from nlm.kernels.head import tiling as head
from nlm.kernels.mixing import linear as mixing
from nlm.kernels.mixing import scan
from nlm.kernels.recurrent import strategies
from nlm.kernels.recurrent import tiling as step
from nlm.kernels.recurrent.grouped_gemm import Gemm, layer_gemm
from nlm.kernels.runtime.gpus import TARGETS, simulate
from nlm.kernels.runtime.tiles import Problem, Tile, force
from tests.contract import ops
from tests.contract.checks import check
from tests.contract.ops import KEEP, RECOMPUTE, traced
from tests.emulator.races import Fault
from tests.kernels.names import KERNELS

SPEC = TARGETS[os.environ["NLM_EMULATE"]]
BF16, F32 = torch.bfloat16, torch.float32
launched = set()


@pytest.fixture
def kernels(kernels):
    yield kernels
    launched.update(kernels.launched)


def name_of(tile, dtype):
    size = f"{tile.block_m}x{tile.block_n}x{tile.block_k}-{tile.num_warps}w{tile.num_stages}s"
    return f"{size}-{str(dtype).removeprefix('torch.')}"


def every_tile(rule, kernel=""):
    pairs = dict.fromkeys(
        (tile, dtype)
        for dtype in (BF16, F32)
        for rows in (0, 64, 16)
        for depth in (4096, 256)
        for tile in rule(SPEC, Problem(kernel, dtype, rows, depth))
    )
    return pytest.mark.parametrize("tile, dtype", pairs, ids=[name_of(*pair) for pair in pairs])


def past_the_pipeline(tile):
    return tile.num_stages * tile.block_k + 16


@pytest.fixture
def two_sms():
    """So that a persistent program takes several tiles in turn."""
    with simulate(SPEC._replace(num_sms=2)):
        yield


@every_tile(head.candidates)
def test_head_tiles(kernels, two_sms, tile, dtype):
    """Forward keeps E for one gradient, and the other's backward does the matmul again."""
    N, D, V = tile.block_m + 3, past_the_pipeline(tile), tile.block_n + 8
    with force(tile):
        for op in (ops.LOSS.under(KEEP), ops.LOSS.under(RECOMPUTE)):
            check(op, kernels, op.tensors(kernels, dtype, (N, D, V)))
        assert "nlm_dlogits_recompute" in kernels.launched
        # Each token has a word of its own far above the rest.
        words, weight = torch.randperm(V)[:N], torch.randn(V, D).sign().to(dtype)
        assert torch.equal(functional.linear_sample(weight[words], weight).tokens, words)


@pytest.mark.parametrize(
    "name, dtype",
    [("loss-cublas", BF16), ("loss-cublas-recompute", torch.float16)],
    ids=["keep", "recompute"],
)
def test_the_cublas_route(kernels, name, dtype):
    op = ops.OPS[name]
    check(op, kernels, op.tensors(kernels, dtype, (35, 72, 256 + 131)))


def test_a_weights_gradient_by_split_k(kernels, request):
    matmul = torch.backends.cuda.matmul  # whose setting then differs from the layers'
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    a, b, out = torch.randn(600, 70).T, torch.randn(600, 24), torch.empty(70, 24)
    layer_gemm(Gemm(a, b, out))
    assert kernels.launched == ["nlm_grouped_gemm"]
    torch.testing.assert_close(out, a @ b, rtol=0, atol=1e-4)


@every_tile(step.candidates, step.ELMAN)
def test_step_tiles(kernels, tile, dtype):
    with force(tile):
        size = (tile.block_m + 3, past_the_pipeline(tile), tile.block_n + 8)
        tensors = ops.STEP.tensors(kernels, dtype, size)
        check(ops.STEP, kernels, tensors, frozen=set(tensors))


@every_tile(step.candidates, "lstm")
def test_gated_step_tiles(kernels, tile, dtype):
    with force(tile):
        size = (tile.block_m + 3, past_the_pipeline(tile), tile.block_n + 8)
        tensors = ops.LSTM_STEP.tensors(kernels, dtype, size)
        check(ops.LSTM_STEP, kernels, tensors, frozen=set(tensors))


@every_tile(mixing.candidates)
@ops.each({"gated": ops.GATED, "window": ops.WINDOW})
def test_activated_tiles(kernels, op, tile, dtype):
    size = (tile.block_m + 3, past_the_pipeline(tile), tile.block_n // 2 + 8)
    with force(tile):
        check(op, kernels, op.tensors(kernels, dtype, size))


def every_layer_tile():
    """Only the tile that holds the whole weight depends on H, and the others are tried at 40."""
    found = {}
    for cell, dtype, H in (("lstm", BF16, 128), ("gru", BF16, 40), ("tanh", BF16, 40)):
        shape = strategies.Shape(cell, dtype, "ieee", 33, H, H, 1, False, False)
        for tile in strategies.candidates(SPEC, shape):
            strategy = strategies.strategy_of(tile)
            size = H if strategy == strategies.SINGLE_SM else 40
            name = (
                strategy
                if strategy == strategies.SINGLE_SM
                else f"{strategy}-{tile.block_m}x{tile.block_n}"
            )
            found.setdefault(name, (tile, cell, size))
    return pytest.mark.parametrize("tile, cell, H", found.values(), ids=found)


@every_layer_tile()
def test_layer_tiles(kernels, tile, cell, H):
    op = dataclasses.replace(ops.LSTM, function=cell, most=(99, H))
    with mock.patch.object(strategies, "tiles_for", lambda *_: [tile]):
        check(op, kernels, op.tensors(kernels, BF16, (tile.block_m + 1, 8, H)))
    assert "nlm_recurrent_backward" in kernels.launched


def test_a_layer_whose_operand_is_staged_in_several_turns(kernels):
    """Backward's nine chunks take turns in the same shared memory."""
    tile = Tile(16, 32, 32, num_warps=2, num_stages=1, split_k=2, persistent=1)
    op = dataclasses.replace(ops.LSTM, function="gru", T=2, most=(3, 72))
    with mock.patch.object(strategies, "tiles_for", lambda *_: [tile]):
        check(op, kernels, op.tensors(kernels, BF16, (3, 8, 72)))


@pytest.mark.parametrize("tile", scan.candidates(SPEC, Problem("", BF16, 0, 16)), ids=str)
def test_scan_tiles(kernels, tile):
    op = dataclasses.replace(ops.SCAN, make=partial(ops.scan_tensors, T=19))
    with force(tile):
        check(op, kernels, op.tensors(kernels, BF16, (1, 16, 19)))


# The kernels that have no tile, and the options that change the others most.
OTHERS = {
    "loss-smooth-capped": (ops.SMOOTH.given(softcap=20.0), BF16, (131, 72, 128)),
    "loss-sampled": (ops.LOSS.given(sampled_backward=0.999), BF16, (35, 16, 131)),
    "loss-float16": (ops.LOSS, torch.float16, (5, 24, 75)),
    "loss-odd-D": (ops.LOSS, BF16, (67, 75, 75)),
    "logprobs": (ops.SEVERAL, BF16, (5, 16, 75)),
    "softmax": (ops.SOFTMAX, BF16, (5, 16, 75)),
    "topk": (ops.TOPK, BF16, (3, 16, 1000)),
    "kl": (ops.KLS["kl-jensen-shannon"], BF16, (5, 16, 75)),
    "step-gru": (ops.GRU_STEP, BF16, (70, 72, 40)),
    "layers-full-multi-SM": (ops.FULL_LSTM.under(strategies.MULTI_SM), BF16, (5, 8, 19)),
    "layers-float32-multi-SM": (ops.LSTM.under(strategies.MULTI_SM), F32, (5, 8, 16)),
    "traced-slstm-heads": (traced("slstm", heads=2).under(strategies.MULTI_SM), BF16, (5, 8, 20)),
    "traced-sums": (traced("from-ones", heads=2).under(strategies.MULTI_SM), F32, (5, 8, 20)),
    "traced-spiking": (traced("spiking").under(strategies.SINGLE_SM), F32, (5, 8, 19)),
    "traced-peephole": (traced("peephole").under(strategies.PER_STEP), BF16, (5, 8, 19)),
    "traced-step": (traced("dreamer", T=1, marks=("resets",), kernel="nlm_step"), BF16, (5, 8, 19)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_kernels(kernels, name):
    op, dtype, size = OTHERS[name]
    check(op, kernels, op.tensors(kernels, dtype, size))


def test_a_row_that_is_rescaled(kernels):
    tensors = ops.LOSS.tensors(kernels, BF16, (5, 16, 700))
    tensors["linear_bias"][-1] = 70
    check(ops.LOSS, kernels, tensors)


@pytest.mark.parametrize("wild", [-1, 75, 2**40])
def test_the_kernel_asserts_that_targets_are_classes(kernels, monkeypatch, wild):
    monkeypatch.setattr("nlm.functional.head.cross_entropy.kernels_can_assert", lambda _: True)
    tensors = ops.LOSS.tensors(kernels, BF16, (5, 16, 75))
    tensors["target"][4] = wild
    with pytest.raises(Fault, match="target needs ids"):
        functional.linear_cross_entropy(**tensors)


BY_ROW = {"top_k": [1, 1000, 40], "top_p": [1.0, 0.01, 1.0], "min_p": [0.0, 0.0, 1.0]}
GREEDY = {"p": {"top_p": 0.01}, "k": {"top_k": 20, "top_p": 0.01}}
GREEDY["by-row"] = {name: torch.tensor(values) for name, values in BY_ROW.items()}


@pytest.mark.parametrize("filters", GREEDY.values(), ids=GREEDY)
def test_a_filter_that_keeps_only_the_likeliest_word(kernels, filters):
    x, weight = torch.randn(3, 16, dtype=BF16), torch.randn(1000, 16, dtype=BF16) / 2
    drawn = functional.linear_sample(x, weight, **filters)
    assert torch.equal(drawn.tokens, (x.double() @ weight.double().T).argmax(1))
    assert "nlm_rejection_sample" in kernels.launched


def test_the_cases_above_launch_every_kernel():
    assert launched | {"nlm_dlogits_recompute"} == KERNELS  # test_head_tiles asserts that one
