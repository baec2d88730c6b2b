"""The modules are drop-ins, and survive what people do to modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune

import nlm
from nlm import functional as F
from nlm.reference import plain


def test_students_opened_their_lamps(route):
    words = ["books", "houses", "lamps", "stamps"]
    W = torch.tensor([[1.2, -0.3, 0.9], [0.2, 0.4, -2.2], [8.9, -1.9, 6.5], [4.5, 2.2, -0.1]])
    x = torch.tensor([-2.3, 0.9, 5.4])
    Wx = torch.tensor([1.83, -11.98, 12.92, -8.91])
    x, W, Wx = (tensor.to(route.device) for tensor in (x, W, Wx))
    probabilities = F.linear_softmax(x, W)
    assert words[probabilities.argmax()] == "lamps"
    torch.testing.assert_close(probabilities, Wx.softmax(0), rtol=1e-5, atol=0)
    torch.testing.assert_close(F.linear_log_softmax(x, W), Wx.log_softmax(0))
    assert bool(route.launched) == route.kernels


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "ours, theirs", [(nlm.LinearSoftmax, nn.Linear), (nlm.RNNCell, nn.RNNCell)]
)
def test_the_same_seed_gives_torchs_state_dict(ours, theirs, bias):
    states = []
    for kind in (ours, theirs):
        torch.manual_seed(0)
        states.append(kind(5, 7, bias).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_head_passes_on_every_option(route):
    head = nlm.LinearSoftmax(8, 20, device=route.device, softcap=0.5)
    x, target = torch.randn(2, 3, 8).to(route.device), torch.arange(6).view(2, 3).to(route.device)
    logits = plain.logits(x, head.weight, head.bias, temperature=0.5, softcap=0.5)
    torch.testing.assert_close(head(x, temperature=0.5), logits.softmax(-1))
    torch.testing.assert_close(
        head(x, target.int(), reduction="none", ignore_index=2, temperature=0.5),
        cross_entropy(logits.transpose(1, 2), target, reduction="none", ignore_index=2),
    )
    head.memory_budget = 10
    for arguments in ((x,), (x, target)):
        with pytest.raises(ValueError, match="memory_budget is 10 bytes"):
            head(*arguments)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_cell_follows_torchs_through_time(route, nonlinearity, batch):
    cells = [kind(5, 7, True, nonlinearity, route.device) for kind in (nlm.RNNCell, nn.RNNCell)]
    cells[0].load_state_dict(cells[1].state_dict())
    sequence, results = torch.randn(4, *batch, 5, device=route.device), []
    for cell in cells:
        h = None
        for x in sequence:
            h = cell(x, h)
        h.square().sum().backward()
        results.append([h, *(parameter.grad for parameter in cell.parameters())])
    torch.testing.assert_close(*results)
    assert cells[0].bias_ih.grad.data_ptr() != cells[0].bias_hh.grad.data_ptr()


def test_tied_weights_get_both_gradients(route):
    embedding, head = nn.Embedding(20, 8).to(route.device), nlm.LinearSoftmax(8, 20, bias=False)
    weight = head.weight = embedding.weight
    ids = torch.arange(6, device=route.device)
    ours = torch.autograd.grad(head(embedding(ids), ids + 1), weight)
    theirs = torch.autograd.grad(cross_entropy(embedding(ids) @ weight.T, ids + 1), weight)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("error")
def test_a_masked_recurrent_weight(route):
    """pytorch 40193."""
    cell, mask = nlm.RNNCell(4, 4, device=route.device), torch.eye(4, device=route.device)
    prune.custom_from_mask(cell, "weight_hh", mask)
    cell(mask, mask + 1).sum().backward()
    assert torch.equal(cell.weight_hh_orig.grad != 0, mask != 0)


@pytest.mark.parametrize("kind, name", [(nlm.LinearSoftmax, "weight"), (nlm.RNNCell, "weight_ih")])
def test_copies_parametrizations_and_deferred_initialisation(route, kind, name):
    layer, x = kind(5, 7, device="meta"), torch.randn(3, 5, device=route.device)
    layer.to_empty(device=route.device).reset_parameters()
    wanted = layer(x)
    assert wanted.isfinite().all()
    assert torch.equal(copy.deepcopy(layer)(x), wanted)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), wanted)
    torch.testing.assert_close(parametrizations.weight_norm(layer, name)(x), wanted)


def test_wrong_options_are_refused_at_construction():
    with pytest.raises(ValueError, match="nonlinearity is 'gelu'"):
        nlm.RNNCell(2, 2, nonlinearity="gelu")
    with pytest.raises(ValueError, match="memory_budget is 'much'"):
        nlm.LinearSoftmax(2, 2, memory_budget="much")
