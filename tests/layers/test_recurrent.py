"""The recurrent layers and cells are drop-ins for torch.nn's."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import nlm
from nlm.bench.timer import peak_bytes
from nlm.fallback.recurrent import native

T, B, D, H = 3, 4, 5, 7
every_kind = pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
SETTINGS = [
    ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bias": False}),
    ("GRU", {"bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    ("LSTM", {"bias": False, "batch_first": True}),
]
every_setting = pytest.mark.parametrize("kind, options", SETTINGS, ids=str)


def pair(kind, device, **options):
    """Ours, with a checkpoint of theirs."""
    ours, theirs = (getattr(module, kind)(D, H, device=device, **options) for module in (nlm, nn))
    file = io.BytesIO()
    torch.save(theirs.state_dict(), file)
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return ours, theirs


def state_for(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    sizes = [layer.proj_size or H, H][: 1 + (layer.mode == "LSTM")]
    parts = [
        layer.weight_hh_l0.new_empty(count, *batch, n).normal_().requires_grad_() for n in sizes
    ]
    return tuple(parts) if len(parts) == 2 else parts[0]


def with_gradients(result, *sources):
    outputs = [t for t in tree_leaves(result) if t is not None and t.is_floating_point()]
    loss = sum(output.float().sin().sum() for output in outputs)
    return result, torch.autograd.grad(loss, tree_leaves(sources))


@every_setting
def test_the_same_seed_gives_torchs_layers(kind, options):
    layers = []
    for module in (nlm, nn):
        torch.manual_seed(0)
        layers.append(getattr(module, kind)(D, H, **options))
        layers[-1].reset_parameters()
    ours, theirs = layers
    assert list(ours.state_dict()) == list(theirs.state_dict()) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours.all_weights, theirs.all_weights, rtol=0, atol=0)
    ours.flatten_parameters()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@every_setting
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed", "packed-sorted"])
def test_layers_load_a_checkpoint_and_give_torchs_results(route, kind, options, form):
    ours, theirs = pair(kind, route.device, **options)
    shape = (T, D) if form == "unbatched" else (B, T, D) if ours.batch_first else (T, B, D)
    x = torch.randn(shape, device=route.device, requires_grad=True)
    hx = None if form == "packed-sorted" else state_for(ours, *[B] * (form != "unbatched"))
    results = []
    for layer in (ours, theirs):
        input = x
        if form.startswith("packed"):
            lengths = [3, 2, 2, 1] if hx is None else [2, 3, 1, 2]
            input = pack_padded_sequence(x, lengths, ours.batch_first, enforce_sorted=hx is None)
        output, state = layer(input, hx)
        assert isinstance(output, PackedSequence) == form.startswith("packed")
        states = () if hx is None else hx
        results.append(with_gradients((output, state), x, states, list(layer.parameters())))
    torch.testing.assert_close(*results)
    assert ("nlm_recurrent_backward" in route.launched) == route.kernels


@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell"])
@pytest.mark.parametrize("batch, bias", [((), True), ((3,), False)])
def test_gated_cells_follow_torchs_steps(route, kind, batch, bias):
    sequence, results = torch.randn(T, *batch, D, device=route.device), []
    for module in (nlm, nn):
        torch.manual_seed(1)
        cell, state = getattr(module, kind)(D, H, bias, route.device), None
        for x in sequence:
            state = cell(x, state)
        results.append((cell.state_dict(), with_gradients(state, list(cell.parameters()))))
    torch.testing.assert_close(*results)


@every_kind
def test_plain_layers_on_the_fallback_are_one_native_op(fallback, monkeypatch, kind):
    layer, calls = getattr(nlm, kind)(D, H, 2), []
    op = native.OPS[layer.cell]
    monkeypatch.setitem(native.OPS, layer.cell, lambda *args: calls.append(1) or op(*args))
    layer(torch.randn(T, B, D))
    assert len(calls) == 1


def test_layers_compile_whole_for_any_length(route):
    """pytorch 158007."""
    torch.compiler.reset()
    lstm = nlm.LSTM(D, H, 2, device=route.device)
    compiled = torch.compile(lstm, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps, rows, stance in ((2, 6, "default"), (9, 4, "fail_on_recompile")):
        x = torch.randn(steps, rows, D, device=route.device)
        with torch.compiler.set_stance(stance):
            results = [with_gradients(f(x), list(lstm.parameters())) for f in (compiled, lstm)]
        torch.testing.assert_close(*results)


def test_backward_through_layers_in_eval_mode(route):
    """pytorch 5878."""
    ours, theirs = pair("LSTM", route.device, num_layers=2, dropout=0.5)
    theirs.dropout, x = 0.0, torch.randn(T, B, D, device=route.device)
    results = [with_gradients(f(x), list(f.parameters())) for f in (ours.eval(), theirs)]
    torch.testing.assert_close(*results)


@every_kind
def test_layers_under_bfloat16_autocast(route, kind):
    """returnn 1529."""
    ours, theirs = pair(kind, route.device)
    x = torch.randn(T, B, D, device=route.device)
    with torch.autocast(route.device, torch.bfloat16):
        output, state = ours(x)
        again = ours(x, state)[0]
    assert {t.dtype for t in tree_leaves((output, state, again))} == {torch.bfloat16}
    torch.testing.assert_close(output.float(), theirs(x)[0], rtol=0, atol=2**-6)


@pytest.mark.filterwarnings("error")
def test_layers_with_a_masked_recurrent_weight(route):
    """pytorch 40193."""
    lstm = nlm.LSTM(D, H, device=route.device)
    mask = torch.rand_like(lstm.weight_hh_l0) < 0.5
    prune.custom_from_mask(lstm, "weight_hh_l0", mask)
    for _ in range(2):
        lstm(torch.randn(T, B, D, device=route.device))[0].sum().backward()
    assert torch.equal(lstm.weight_hh_l0_orig.grad != 0, mask)


def test_reseeded_dropout_between_layers(route):
    """pytorch 90168."""
    gru, x = nlm.GRU(D, H, 2, dropout=0.5).to(route.device), torch.randn(T, B, D).to(route.device)
    first, second, other = [(torch.manual_seed(seed), gru(x)[0])[1] for seed in (1, 1, 2)]
    assert torch.equal(first, second) and not torch.equal(first, other)
    assert first.all()  # the last layer's output is not dropped


@pytest.mark.parametrize("layer_norm", [False, True])
def test_layers_survive_copies_parametrizations_and_deferred_initialisation(route, layer_norm):
    lstm = nlm.LSTM(D, H, device="meta", layer_norm=layer_norm)
    x = torch.randn(2, B, D, device=route.device)
    assert lstm(x.to("meta"))[0].shape == (2, B, H)
    lstm.to_empty(device=route.device).reset_parameters()
    wanted = lstm(x)[0]
    assert wanted.isfinite().all() and (not layer_norm or (lstm.gain_cell_l0 == 1).all())
    assert torch.equal(copy.deepcopy(lstm)(x)[0], wanted)
    assert torch.equal(pickle.loads(pickle.dumps(lstm))(x)[0], wanted)
    doubled = {name: 2 * parameter for name, parameter in lstm.named_parameters()}
    assert not torch.equal(torch.func.functional_call(lstm, doubled, x)[0], wanted)
    torch.testing.assert_close(parametrizations.weight_norm(lstm, "weight_hh_l0")(x)[0], wanted)
    lstm.to(route.device).flatten_parameters()


def test_layers_take_an_empty_batch(route):
    lstm = nlm.LSTM(D, H, bidirectional=True, device=route.device, layer_norm=True)
    result, gradients = with_gradients(
        lstm(torch.ones(T, 0, D).to(route.device)), [*lstm.parameters()]
    )
    assert result[0].shape == (T, 0, 2 * H) and not any(g.any() for g in gradients)


def peak(layer, steps, train, device):
    x = torch.empty(steps, 32, 64, device=device).normal_().requires_grad_(train)
    upstream = torch.ones(steps, 32, 64, device=device)

    def call():
        with torch.set_grad_enabled(train):
            output = layer(x)[0]
            if train:
                torch.autograd.grad(output, [x, *layer.parameters()], upstream)

    call()
    return peak_bytes(call, x.device) / upstream[0].nbytes


@pytest.mark.parametrize("kind, slots", [("RNN", 1), ("GRU", 4), ("LSTM", 4)])
def test_the_memory_of_layers(kernels, monkeypatch, kind, slots):
    """In units of one step's output. The interpreter would be slow, and no kernel allocates."""
    if kernels.device == "cpu":
        monkeypatch.setattr("nlm.kernels.recurrent.time_loop.launch_steps", lambda *_: None)
    ours, theirs = (getattr(module, kind)(64, 64, device=kernels.device) for module in (nlm, nn))

    def per_step(layer, train):
        short, middle, long = (peak(layer, n, train, kernels.device) for n in (100, 250, 400))
        assert layer is theirs or long - middle == pytest.approx(middle - short, rel=0.05)
        return (long - short) / 300

    # The slots, each step's state and the output. The input's gradient takes the states' place.
    assert per_step(ours, True) < slots + (2 if kind == "LSTM" else 1) + 1.05
    assert per_step(ours, True) <= per_step(theirs, True)
    assert per_step(ours, False) < slots + 1.05
