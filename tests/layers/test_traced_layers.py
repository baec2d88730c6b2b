"""`nlm.Recurrent` is a peer of `nlm.LSTM`, and `nlm.SLSTM` is the paper's cell."""

import copy
import os

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import nlm
from nlm.kernels.recurrent.operands import CELLS
from tests.contract.checks import check
from tests.contract.ops import traced
from tests.kernels.versions import python
from tests.layers import cells


def with_gradients(layer, *args, call=None, **options):
    results = [
        t for t in tree_leaves((layer if call is None else call)(*args, **options)) if t is not None
    ]
    results = [tensor for tensor in results if tensor.is_floating_point()]
    loss = sum(tensor.float().sin().sum() for tensor in results)
    return results, torch.autograd.grad(loss, list(layer.parameters()))


@pytest.mark.parametrize("form", ["padded", "packed", "unbatched", "token"])
def test_a_traced_lstm_equals_torchs(route, form):
    options = dict(num_layers=2, bidirectional=form != "padded", batch_first=True)
    theirs = nn.LSTM(3, 5, **options, device=route.device)
    ours = nlm.Recurrent(cells.cell("lstm"), 3, 5, **options, device=route.device)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 2, 3, device=route.device)
    packed = pack_sequence([x[0, :1], x[1]], enforce_sorted=False)
    x = {"padded": x, "packed": packed, "unbatched": x[0], "token": x[:, :1]}[form]
    assert_close(with_gradients(ours, x), with_gradients(theirs, x))
    assert bool(route.launched) == route.kernels


def test_dropout_is_that_of_our_lstm(fallback):
    options = dict(num_layers=2, dropout=0.5, weight_dropout=0.5)
    lstm, x = nlm.LSTM(3, 5, **options), torch.randn(4, 2, 3)
    ours = nlm.Recurrent(cells.cell("lstm"), 3, 5, **options)
    ours.load_state_dict(lstm.state_dict())
    outputs = []
    for layer, seed in ((lstm, 0), (ours, 0), (ours, 1)):
        torch.manual_seed(seed)
        outputs.append(layer(x, lengths=[4, 4], resets=torch.zeros(4, 2))[0])
    assert_close(outputs[0], outputs[1])
    assert not torch.allclose(outputs[1], outputs[2])


def test_a_cells_parameters_are_named_and_reset_like_the_others():
    layer = nlm.Recurrent(cells.cell("spiking"), 3, 4, 2, bidirectional=True, heads=2)
    own = {name: p for name, p in layer.named_parameters() if name.startswith(("leak", "decay"))}
    suffixes = ("_l0", "_l0_reverse", "_l1", "_l1_reverse")
    assert list(own) == [name + suffix for suffix in suffixes for name in ("leak", "decay")]
    nn.utils.parametrize.register_parametrization(layer, "leak_l0", nn.Identity())
    for parameter in layer.parameters():
        parameter.data.fill_(9)
    layer.reset_parameters()
    assert [p.unique().item() for p in own.values()] == [1.0, 2.0] * 4
    assert layer.weight_hh_l1.shape == (4, 2) and layer.weight_hh_l1.abs().max() <= 0.5


def test_slstm_follows_the_papers_equations(route):
    """They have no stabiliser, which changes nothing until they overflow."""
    layer, x = nlm.SLSTM(3, 6, device=route.device), torch.randn(4, 2, 3, device=route.device) * 5
    w_ih, w_hh, b_ih, b_hh = (p.double() for p in layer.parameters())
    h = c = n = x.new_zeros(2, 6, dtype=torch.float64)
    for token, output in zip(x.double(), layer(x)[0], strict=True):
        i, f, g, o = (token @ w_ih.T + b_ih + h @ w_hh.T + b_hh).chunk(4, 1)
        c, n = f.sigmoid() * c + i.exp() * g.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
        assert_close(output, h.float())
    assert all(t.isfinite().all() for t in tree_leaves(with_gradients(layer, x * 1000)))


@pytest.mark.parametrize("name", ["slstm", "from-ones"])
def test_a_reset_is_a_fresh_start(route, name):
    layer = nlm.Recurrent(cells.cell(name), 3, 6, device=route.device)
    x, resets = torch.randn(4, 2, 3, device=route.device), torch.zeros(4, 2, device=route.device)
    resets[2] = 1
    output, state = layer(x, resets=resets)
    assert_close((output[2:], state), layer(x[2:]))


def test_stepping_in_16_bits_with_float32_states_equals_one_pass(route):
    layer = nlm.SLSTM(3, 6, heads=2, device=route.device, dtype=torch.bfloat16)
    x = torch.randn(4, 2, 3, device=route.device, dtype=torch.bfloat16)
    h, c, n, m = layer(x[:1])[1]
    state = given = (h, c.float(), n.float(), m.float())
    for token in x:
        state = layer(token[None], state)[1]
    assert_close(state, layer(x, given)[1])
    assert [part.dtype for part in layer(x, (h, c, n.float(), m))[1]] == [
        x.dtype, x.dtype, torch.float32, x.dtype
    ]  # fmt: skip


@pytest.mark.parametrize("T", [1, 2])
def test_backward_finds_the_spikes_that_forward_found(route, T):
    """z is 0.5 + 2⁻¹⁰, which bfloat16 rounds to 0.5."""
    cell = nlm.Cell(lambda z, state: z[0] * (z[0] > 0.5), 1)
    layer = nlm.Recurrent(cell, 1, 1, device=route.device, dtype=torch.bfloat16)
    for parameter, value in zip(layer.parameters(), (0, 0, 0.5, 2**-10), strict=True):
        parameter.data.fill_(value)
    output = layer(layer.bias_ih_l0.new_ones(T, 1, 1))[0][0]
    assert bool(output) == bool(torch.autograd.grad(output, layer.bias_ih_l0)[0])


@pytest.mark.parametrize("name", ["spiking", "dreamer"])
def test_it_compiles_whole_for_any_length(route, name):
    torch.compiler.reset()
    layer = nlm.Recurrent(cells.cell(name), 3, 4, device=route.device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for T in (5, 6) if name == "spiking" else (1,):
        x = torch.randn(T, 2, 3, device=route.device) * 3
        assert_close(with_gradients(layer, x, call=compiled), with_gradients(layer, x))
        counts.add(counter.frame_count)
    assert len(counts) == 1 and bool(route.launched) == route.kernels


def test_the_fallback_has_second_derivatives(fallback):
    layer = nlm.Recurrent(cells.cell("peephole"), 2, 2, dtype=torch.float64)
    x = torch.randn(2, 1, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x)


def test_the_fallback_takes_the_inputs_gemm_once(fallback):
    layer, x = nlm.SLSTM(3, 8), torch.randn(7, 2, 3)
    with torch.profiler.profile(record_shapes=True) as profile:
        layer(x)
    gemms = [e.input_shapes for e in profile.events() if e.name in ("aten::mm", "aten::addmm")]
    assert len(gemms) == 1 + 7 and [14, 3] in gemms[0]


def test_a_copy_and_a_parametrized_layer(fallback):
    layer, x = nlm.SLSTM(3, 4, heads=2), torch.randn(3, 2, 3)
    twin = parametrizations.weight_norm(copy.deepcopy(layer), "weight_hh_l0")
    assert_close(twin(x), layer(x))
    assert twin.weight_ih_l0 is not layer.weight_ih_l0


LOAD = """
import sys, torch, nlm
layers, x, wanted = torch.load(sys.argv[1], weights_only=False)
for backend in sys.argv[2:]:
    with nlm.backend(backend):
        torch.testing.assert_close([layer(x) for layer in layers], wanted)
        print(backend)
"""


@pytest.mark.slow
def test_a_pickle_loads_in_a_new_process(tmp_path):
    pytest.importorskip("triton")
    layers = [nlm.SLSTM(3, 4, heads=2), nlm.Recurrent(cells.cell("spiking"), 3, 4)]
    x, path = torch.randn(3, 2, 3) * 3, os.fspath(tmp_path / "layers.pt")
    torch.save((layers, x, [layer(x) for layer in layers]), path)
    printed = python("installed", "-c", LOAD, path, "torch", "triton", TRITON_INTERPRET="1")
    assert printed.split() == ["torch", "triton"]


def test_an_exported_program_says_which_cell_it_lacks(fallback, monkeypatch):
    layer, x = nlm.SLSTM(3, 4), torch.randn(3, 2, 3)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")  # as the exporter needs
    program = torch.export.export(layer, (x,)).module()
    monkeypatch.delitem(CELLS, layer.cell)
    with pytest.raises(RuntimeError, match="first make an nlm.Recurrent of the same cell"):
        program(x)
    nlm.SLSTM(5, 4)
    assert_close(program(x), layer(x))


def test_padding_of_nan_reaches_no_gradient(route):
    op = traced("from-ones")
    tensors = op.tensors(route, size=(5, 3, 6))
    tensors["input"][torch.arange(op.T, device=route.device) >= tensors["lengths"][:, None]] = 0
    clean = check(op, route, tensors)
    tensors["input"][tensors["input"] == 0] = torch.nan
    assert_close(check(op, route, tensors), clean)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: nlm.Recurrent(cells.lstm, 3, 4), "cell is <function lstm.*must be an nlm.Cell"),
        (lambda: nlm.SLSTM(3, 4, heads=3), "heads is 3, and must divide hidden_size, 4"),
        (lambda: nlm.SLSTM(3, 4, heads=0), "heads is 0"),
        (lambda: nlm.SLSTM(3, 4)(torch.ones(2, 3), torch.ones(2, 1, 4)), "must be 4 tensors"),
        (
            lambda: nlm.SLSTM(3, 4)(torch.ones(2, 3), [*torch.ones(3, 1, 4), torch.ones(4)]),
            r"hx\[3\] has shape \(4,\), and needs \(1, 4\)",
        ),
        (lambda: nlm.revert(nlm.SLSTM(3, 4)), "torch.nn has no such layer"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(ValueError, match=words):
        call()
