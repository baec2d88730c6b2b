"""Every tile that a launcher can pick gives the right result, at its production size."""

import contextlib

import pytest
import torch

from nlm import functional
from nlm.kernels.head import tiling as head
from nlm.kernels.mixing import linear as mixing
from nlm.kernels.mixing import scan
from nlm.kernels.recurrent import tiling as step
from nlm.kernels.runtime.gpus import TARGETS, gpu_of, simulate
from nlm.kernels.runtime.tiles import Problem, force
from tests.contract.checks import check
from tests.contract.ops import (
    GATED,
    LOG_SOFTMAX,
    LOSS,
    LSTM_STEP,
    RECOMPUTE,
    SCAN,
    SMOOTH,
    STEP,
    TOPK,
    WINDOW,
    each,
)

GPU = torch.cuda.is_available()
SPECS = (
    [gpu_of(torch.device("cuda", 0))]
    if GPU
    else [gpu for gpu in TARGETS.values() if gpu.has_fast_dot]
)


def every_tile(rule, kernel=""):
    pairs = {
        (tile, dtype): f"{tile}, {name}".replace(", ", "-").replace(" ", "")
        for gpu in SPECS
        for name, dtype in (("bfloat16", torch.bfloat16), ("float32", torch.float32))
        for rows in (16, 64, 0)
        for depth in (256, 4096)
        for tile in rule(gpu, Problem(kernel, dtype, rows, depth))
    }
    return pytest.mark.parametrize("tile, dtype", pairs, ids=pairs.values())


def few_sms():
    """So that a persistent program takes several tiles in turn. A real GPU gets many tiles."""
    small = TARGETS["sm_90"]._replace(num_sms=2)
    return contextlib.nullcontext() if GPU else simulate(small)


EPILOGUES = {
    "loss": LOSS,
    "loss-smooth-recompute": SMOOTH.under(RECOMPUTE),
    "log-softmax": LOG_SOFTMAX,
    "topk": TOPK,
}


@every_tile(head.candidates)
@each(EPILOGUES)
def test_head_tiles(op, kernels, tile, dtype):
    size = (tile.block_m + 3, 2 * tile.block_k + 8, (150 if GPU else 2) * tile.block_n + 8)
    with force(tile), few_sms():
        check(op.given(softcap=20.0), kernels, op.tensors(kernels, dtype, size))


@every_tile(head.candidates)
def test_sample_tiles(kernels, tile, dtype):
    """Each token has a word of its own far above the rest, so the draws cover the subtiles."""
    N, V = tile.block_m + 3, 2 * tile.block_n + 8
    words = torch.randperm(V, device=kernels.device)[:N]
    weight = 5 * torch.randn(V, 64, device=kernels.device).sign().to(dtype)
    with force(tile), few_sms():
        assert torch.equal(functional.linear_sample(weight[words], weight).tokens, words)
    assert "nlm_lse_partials" in kernels.launched


@every_tile(step.candidates, step.ELMAN)
def test_step_tiles(kernels, tile, dtype):
    size = (tile.block_m + 3, 2 * tile.block_k + 8, tile.block_k + tile.block_n + 1)
    with force(tile):
        check(STEP, kernels, STEP.tensors(kernels, dtype, size))


@every_tile(step.candidates, "lstm")
def test_gated_step_tiles(kernels, tile, dtype):
    size = (tile.block_m + 3, tile.block_k + 8, tile.block_n + 1)
    with force(tile):
        check(LSTM_STEP, kernels, LSTM_STEP.tensors(kernels, dtype, size))


@every_tile(mixing.candidates)
@each({"gated": GATED, "window": WINDOW})
def test_activated_tiles(op, kernels, tile, dtype):
    size = (tile.block_m + 3, tile.block_k + 8, tile.block_n + 1)
    with force(tile):
        check(op, kernels, op.tensors(kernels, dtype, size))


@pytest.mark.parametrize("tile", scan.candidates(SPECS[0], Problem("", torch.float32, 0, 16)))
def test_scan_tiles(kernels, tile):
    with force(tile):
        check(SCAN, kernels, SCAN.tensors(kernels, torch.float32, (2, 16, 19)))


@pytest.mark.parametrize("V", [128, 129])
def test_a_capped_loss_with_and_without_an_edge(kernels, V):
    check(LOSS.given(softcap=20.0), kernels, LOSS.tensors(kernels, torch.bfloat16, (5, 16, V)))


def test_gated_on_more_token_blocks_than_a_group(kernels):
    with force(mixing.candidates(SPECS[0], Problem("", torch.bfloat16, 16, 16))[0]):
        check(GATED, kernels, GATED.tensors(kernels, torch.bfloat16, (16 * 10 + 1, 16, 70)))


def test_loss_on_more_token_blocks_than_a_group(kernels):
    with force(head.candidates(SPECS[0], Problem("", torch.bfloat16, 16, 16))[0]):
        check(LOSS, kernels, LOSS.tensors(kernels, torch.bfloat16, (16 * 17 + 1, 16, 300)))


@each({"loss": LOSS.given(return_stats=True), "log-softmax": LOG_SOFTMAX})
def test_more_vocabulary_tiles_than_are_merged_at_once(op, kernels):
    tensors = op.tensors(kernels, torch.float32, (2, 8, 64 * 513 + 1))
    tensors["linear_bias"][-1] = 70  # past the headroom, so that the whole row is rescaled
    check(op, kernels, tensors)
