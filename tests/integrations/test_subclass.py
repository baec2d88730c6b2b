"""`convert(model, subclass=True)` makes layers that are both nlm's and torch.nn's."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import nlm

each_kind = pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])


def pair(kind, device="cpu"):
    plain = getattr(nn, kind)(4, 6, 2, device=device)
    return plain, nlm.convert(copy.deepcopy(plain), subclass=True, strict=True)


def is_both(layer, kind):
    return issubclass(type(layer), getattr(nn, kind)) and isinstance(layer, getattr(nlm, kind))


@each_kind
def test_code_that_branches_on_the_class_takes_its_own_branch(route, kind):
    def first_action(rnn, observation):
        h = observation.new_zeros(rnn.num_layers, 1, rnn.hidden_size)
        return rnn(observation[None], (h, h) if isinstance(rnn, nn.LSTM) else h)[0][0]

    (plain, ours), x = pair(kind, route.device), torch.randn(1, 4, device=route.device)
    assert is_both(ours, kind) and repr(ours) == repr(plain)
    assert_close(first_action(ours, x), first_action(plain, x))
    assert bool(route.launched) == route.kernels


@each_kind
def test_it_pickles_copies_rebuilds_and_reverts(kind):
    (plain, ours), x = pair(kind), torch.randn(3, 2, 4)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert is_both(twin, kind)
        assert_close(twin(x, lengths=[3, 3]), plain(x))
    assert type(ours)(4, 6, 2).state_dict().keys() == plain.state_dict().keys()
    assert type(nlm.revert(ours)) is type(plain) and vars(ours).keys() == vars(plain).keys()


def test_a_parametrized_layer_is_still_ours(kernels):
    (plain, ours), x = pair("LSTM", kernels.device), torch.randn(2, 2, 4, device=kernels.device)
    parametrizations.weight_norm(ours, "weight_hh_l0")
    assert is_both(nlm.convert(ours, strict=True), "LSTM")
    assert_close(ours(x), plain(x))
    assert "nlm_recurrent_forward" in kernels.launched
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(nlm.revert(ours)) is nn.LSTM


def test_it_is_off_by_default_and_can_be_asked_for_later():
    model = nlm.convert(
        nn.ModuleList([nn.GRU(4, 6), nlm.LSTM(4, 6, zoneout=0.5), nn.GRUCell(4, 6)])
    )
    assert not isinstance(model[0], nn.GRU)
    nlm.convert(nlm.convert(model, subclass=True), strict=True)
    assert is_both(model[0], "GRU") and is_both(model[1], "LSTM") and model[1].zoneout == 0.5
    assert type(model[2]) is nlm.GRUCell


@pytest.mark.slow
def test_the_compiler_breaks_its_graph_there_and_is_still_right():
    torch.compiler.reset()
    (plain, ours), x = pair("LSTM"), torch.randn(3, 2, 4)
    model = torch.compile(lambda x: ours(x * 2)[0] + 1, backend="aot_eager")
    assert_close(model(x), plain(x * 2)[0] + 1)


def test_torchrls_module():
    modules = pytest.importorskip("torchrl.modules")
    module = modules.LSTMModule(input_size=4, hidden_size=8, in_key="seen", out_key="features")
    is_init = torch.zeros(2, 6, 1, dtype=torch.bool)
    is_init[:, 0] = is_init[0, 4] = True
    values = {"seen": torch.randn(2, 6, 4), "is_init": is_init}
    batch = pytest.importorskip("tensordict").TensorDict(values, [2, 6])
    with modules.set_recurrent_mode(True):
        wanted = module(batch.clone())["features"]
        assert is_both(nlm.convert(module, subclass=True).lstm, "LSTM")
        assert_close(module(batch.clone())["features"], wanted)
