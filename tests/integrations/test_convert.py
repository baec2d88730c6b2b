"""`nlm.convert` on torch.nn's recurrent modules."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import nlm

MODULES = {
    "RNN": lambda: nn.RNN(4, 6, 2, nonlinearity="relu", batch_first=True),
    "GRU": lambda: nn.GRU(4, 6, bidirectional=True, bias=False),
    "LSTM": lambda: nn.LSTM(4, 6, 2, proj_size=3),
    "RNNCell": lambda: nn.RNNCell(4, 6, nonlinearity="relu"),
    "GRUCell": lambda: nn.GRUCell(4, 6).eval(),
    "LSTMCell": lambda: nn.LSTMCell(4, 6, bias=False),
}


class Mine(nn.LSTM):
    pass


@pytest.mark.parametrize("name", MODULES)
def test_a_converted_module_trains_as_before_with_its_earlier_optimiser(route, name):
    ours = MODULES[name]().to(route.device)
    plain, x = copy.deepcopy(ours), torch.randn(3, 4, device=route.device)
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (plain, ours)]
    assert type(nlm.convert(ours, strict=True)) is getattr(nlm, name)
    assert ours.training == plain.training and repr(ours) == repr(plain)
    for module, optimizer in zip((plain, ours), optimizers, strict=True):
        sum(each.sum() for each in tree_leaves(module(x))).backward()
        optimizer.step()
    assert bool(route.launched) == route.kernels
    assert_close(ours.state_dict(), plain.state_dict())


def test_ties_hooks_and_pruning_stay_and_the_log_tells_all(caplog):
    shared, calls = nn.GRU(4, 4), []
    model = nn.ModuleDict(
        {"a": shared, "b": nn.Sequential(shared), "c": nn.GRU(4, 4), "d": Mine(4, 4)}
    )
    model["e"] = parametrizations.weight_norm(nn.RNN(4, 4), "weight_hh_l0")
    model["c"].weight_hh_l0 = shared.weight_hh_l0
    prune.l1_unstructured(model["c"], "weight_ih_l0", 0.5)
    shared.register_forward_hook(lambda *_: calls.append(1))
    x, parameters, keys = torch.randn(3, 4), list(model.parameters()), list(model.state_dict())
    before = model["c"](x)

    with pytest.raises(ValueError, match=r"cannot convert d \(Mine\): it is a subclass.*; or e "):
        nlm.convert(model, strict=True)
    assert type(shared) is nn.GRU
    with caplog.at_level(logging.INFO, "nlm"):
        nlm.convert(nlm.convert(model))
    told = [" ".join(message.split()[1:3]) for message in caplog.messages]
    assert told == ["converted a", "converted c", "left d", "left e", "left d", "left e"]
    assert model["b"][0] is model["a"] is shared and type(model["d"]) is Mine
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert_close(model["c"](x), before)
    assert shared(x) and calls == [1]


def test_wrong_arguments():
    with pytest.raises(TypeError, match="model is a dict"):
        nlm.convert({})
    with pytest.raises(ValueError, match="memory_budget is 'lots'"):
        nlm.convert(nn.Linear(1, 1), memory_budget="lots")


def test_a_later_call_keeps_what_it_leaves_out_and_can_switch_it_off():
    torch.manual_seed(0)
    plain, x, target = nn.Linear(8, 4000), torch.randn(64, 8), torch.randint(4000, (64,))
    head = copy.deepcopy(plain)

    def is_exact():
        losses = (nn.functional.cross_entropy(each(x), target) for each in (head, plain))
        found, wanted = map(torch.autograd.grad, losses, (head.weight, plain.weight))
        return torch.allclose(found[0], wanted[0], atol=1e-6)

    nlm.convert(nlm.convert(head, head=head, strict=True, sampled_backward=0.1))
    assert not is_exact()
    nlm.convert(head, sampled_backward=None)
    assert is_exact()
    with pytest.raises(RuntimeError, match="applies sort"):
        head(x).sort()
    with pytest.warns(nlm.LogitsBuiltWarning):
        nlm.convert(head, strict=False)(x).sort()
