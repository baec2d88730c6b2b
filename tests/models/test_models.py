"""Every composition is causal, decodes as it trains, and runs on the kernels."""

import copy
import dataclasses

import pytest
import torch
from torch.testing import assert_close

import nlm
from nlm.models.architecture import Architecture
from nlm.models.language import COMPOSITIONS, LanguageModel

V, T = 23, 9
SMALL = Architecture(hidden=8, layers=2, window=3, heads=2, dropout=0.0)
VARIANTS = {name: {"model": name} for name in COMPOSITIONS} | {
    "concatenation": {"model": "window", "layers": 0, "tied": False},
    "one-token window": {"model": "cnn", "window": 1},
    "narrow embedding": {"model": "transformer", "embedding": 6, "activation": "swiglu"},
    "multi-token": {"model": "gru", "multi_token": 2, "embedding": 6, "tied": False},
    "no biases": {"model": "mamba", "bias": False, "window": 1},
}
every_model = pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)


def model_and_ids(changes):
    torch.manual_seed(0)
    model = LanguageModel(dataclasses.replace(SMALL, **changes), V)
    torch.nn.init.normal_(model.embedding.weight)
    return model, torch.randint(V, (2, T))


@every_model
def test_no_model_sees_the_future_or_another_row(changes):
    model, ids = model_and_ids(changes)
    before = model.compose(ids, [])[0]
    for t in range(T):
        changed = ids.clone()
        changed[0, t] = (ids[0, t] + 1) % V
        moved = (model.compose(changed, [])[0] != before).any(-1)
        assert moved[0, t] and not moved[0, :t].any() and not moved[1].any()


@every_model
@pytest.mark.parametrize("size", [1, 4])
def test_decoding_in_pieces_equals_the_whole_pass(changes, size):
    model, ids = model_and_ids(changes)
    pieces, state = [], []
    for piece in ids.split(size, 1):
        output, state = model.compose(piece, state)
        pieces.append(output)
    assert_close((torch.cat(pieces, 1), state), model.compose(ids, []))


@pytest.mark.parametrize("name", ["window", "cnn", "lstm", "slstm", "mamba", "transformer"])
def test_a_training_step_on_the_kernels_equals_the_fallbacks(request, name):
    def step(model):
        loss = model(ids[:, :3].to(device), ids[:, 1:4].to(device), [])[0]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    (model, ids), device = model_and_ids({"model": name, "layers": 1}), "cpu"
    with nlm.backend("torch"):
        wanted = step(copy.deepcopy(model))
    kernels = request.getfixturevalue("kernels")
    device = kernels.device
    assert_close(step(model.to(device)), wanted, check_device=False)
    special = {"window": "window_linear", "mamba": "scan"}
    own = "recurrent_forward" if "lstm" in name else special.get(name, "gated_linear")
    assert {f"nlm_{own}", "nlm_exponentials"} <= set(kernels.launched)


def test_a_sum_forgets_order_and_a_window_does_not():
    ids = torch.tensor([[3, 4, 5], [5, 3, 4]])
    bag, window = (
        model_and_ids({"model": m})[0].compose(ids, [])[0][:, -1] for m in ("sum", "window")
    )
    assert torch.allclose(*bag, atol=1e-6) and not torch.allclose(*window, atol=1e-2)


@every_model
def test_every_parameter_trains_and_ties_hold(changes):
    model, ids = model_and_ids(changes)
    model(ids[:, :-1], ids[:, 1:], [])[0].backward()
    assert [
        name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()
    ] == []
    assert (model.embedding.weight is model.head.weight) == changes.get("tied", True)
