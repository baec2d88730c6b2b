"""What torch.nn rejects is rejected, and a wrong call is refused by name before any launch."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import nlm
from tests.layers.test_recurrent import B, D, H, T


@pytest.mark.parametrize(
    "kind, options",
    [
        ("LSTM", {"hidden_size": 0}),
        ("LSTM", {"hidden_size": 2.0}),
        ("LSTM", {"num_layers": 0}),
        ("LSTM", {"proj_size": H}),
        ("LSTM", {"proj_size": -1}),
        ("LSTM", {"dropout": 1.5}),
        ("GRU", {"dropout": True}),
        ("GRU", {"proj_size": 2}),
        ("RNN", {"proj_size": 2}),
        ("RNN", {"nonlinearity": "sigmoid"}),
        ("LSTM", {"nonlinearity": "tanh"}),
    ],
    ids=str,
)
def test_a_constructor_rejects_what_torchs_does(kind, options):
    arguments = {"input_size": D, "hidden_size": H} | options
    for module in (nn, nlm):
        with pytest.raises((ValueError, TypeError), match=next(iter(options))):
            getattr(module, kind)(**arguments)


@pytest.mark.parametrize(
    "name, value",
    [("zoneout", 1.5), ("zoneout", (0.1, 0.2)), ("weight_dropout", -1), ("layer_norm", "yes")],
)
def test_a_wrong_new_option(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} is .*, and must"):
        nlm.GRU(D, H, **{name: value})


X, STATE, LENGTHS = torch.ones(T, B, D), torch.ones(1, B, H), torch.ones(B, dtype=torch.int64)
PACKED = pack_sequence([X[:, 0], X[:1, 0]])
WRONG_CALLS = [
    ({"input": X[..., :2]}, RuntimeError, r"input has shape \(3, 4, 2\), and needs \(T, B, 5\)"),
    ({"input": X[None]}, ValueError, "input has shape"),
    ({"input": X[:0]}, RuntimeError, "needs at least one step"),
    ({"input": X.half()}, TypeError, "needs torch.float16 like input"),
    ({"input": X.tolist()}, TypeError, "input is a list"),
    ({"input": PackedSequence(PACKED.data[1:], PACKED.batch_sizes)}, ValueError, "batch_sizes"),
    ({"hx": STATE}, TypeError, "must be a pair of tensors"),
    (
        {"hx": (STATE[:, :1], STATE)},
        RuntimeError,
        r"hx\[0\] has shape \(1, 1, 7\), and needs \(1, 4, 7\)",
    ),
    ({"hx": (STATE, STATE[0])}, RuntimeError, r"hx\[1\] has shape \(4, 7\), and needs \(1, 4, 7\)"),
    ({"hx": (STATE, STATE.double())}, TypeError, r"hx\[1\] has dtype torch.float64"),
    ({"input": X[:, 0], "hx": (STATE, STATE)}, RuntimeError, r"and needs \(1, 7\)"),
    ({"lengths": LENGTHS + T}, ValueError, "lengths holds 4, and needs values from 0 to 3"),
    ({"lengths": -LENGTHS}, ValueError, "lengths holds -1"),
    ({"lengths": LENGTHS.float()}, TypeError, "lengths has dtype torch.float32"),
    ({"lengths": LENGTHS[1:]}, ValueError, r"lengths has shape \(3,\), and needs \(4,\)"),
    ({"lengths": [1, 2.5, 3, 1]}, TypeError, "a length is 2.5"),
    ({"lengths": "1231"}, TypeError, "lengths is a str"),
    ({"lengths": LENGTHS.to("meta")}, ValueError, "lengths is on meta"),
    ({"input": PACKED, "lengths": LENGTHS[:2]}, ValueError, "must be None for a PackedSequence"),
    ({"resets": X[..., 0].cfloat()}, TypeError, "resets has dtype torch.complex64"),
    ({"resets": X[0] > 0}, ValueError, r"resets has shape \(4, 5\), and needs \(3, 4\)"),
]


@pytest.mark.parametrize("arguments, error, words", WRONG_CALLS, ids=range(len(WRONG_CALLS)))
def test_a_wrong_call_of_layers(route, arguments, error, words):
    if route.device != "cpu":
        pytest.skip("the checks are the same, but for values, which assert on a GPU")
    with pytest.raises(error, match=words):
        nlm.LSTM(D, H)(**{"input": X} | arguments)
    assert not route.launched


def test_a_replaced_weight_of_the_wrong_shape(fallback):
    gru = nlm.GRU(D, H)
    gru.weight_hh_l0 = nn.Parameter(torch.ones(H, H))
    with pytest.raises(ValueError, match=r"weight_hh_l0 has shape \(7, 7\), and needs \(21, 7\)"):
        gru(X)


def test_the_layers_kernels_read_nothing_past_a_wild_length(kernels, monkeypatch):
    """On a GPU the assert is asynchronous, so the kernels must be safe without it."""
    monkeypatch.setattr("nlm.functional.recurrent.sequences.check_values", lambda *_: None)
    gru, x = nlm.GRU(D, H, bidirectional=True).to(kernels.device), X.to(kernels.device)
    wild = torch.tensor([2**40, -(2**32) + 2, 4, -1], device=kernels.device)
    assert torch.equal(gru(x, lengths=wild)[0], gru(x, lengths=wild.clamp(0, T))[0])
