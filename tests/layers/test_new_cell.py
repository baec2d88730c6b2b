"""The cell that the contributors' page adds, run from the page's own text."""

import pytest
import torch

import nlm
from nlm.reference.error import relative_error
from tests.contract.ops import with_strategy
from tests.layers.new_cell import cell_of_the_manual
from tests.layers.test_recurrent import with_gradients


@pytest.fixture
def layer(tmp_path):
    pytest.importorskip("triton")
    with cell_of_the_manual(tmp_path) as layer:
        yield layer


def test_the_fallback_is_the_formula(layer, fallback):
    plain, x, h = type(layer)("update", 8, 5), torch.randn(1, 3, 8), torch.randn(1, 3, 5)
    z = x @ plain.weight_ih_l0.T + plain.bias_ih_l0 + h @ plain.weight_hh_l0.T + plain.bias_hh_l0
    u = z[..., :5].sigmoid()
    torch.testing.assert_close(plain(x, h)[0], u * h + (1 - u) * z[..., 5:].tanh())


@pytest.mark.parametrize("strategy", ["single-SM", "multi-SM", "per-step"])
def test_the_new_layers_kernels_match_its_fallback(layer, kernels, monkeypatch, strategy):
    x = torch.randn(3, 2, 8, device=kernels.device, requires_grad=True)
    lengths = torch.tensor([2, 3], device=kernels.device)

    def run(layer, x):
        outputs, gradients = with_gradients(layer(x, lengths=lengths), x, [*layer.parameters()])
        return [*outputs, *gradients]

    with with_strategy(strategy):
        ours = run(layer.to(kernels.device), x)
    assert "nlm_recurrent_backward" in kernels.launched
    monkeypatch.undo()
    with nlm.backend("torch"):
        wanted = run(layer.double(), x.double())
    assert all(relative_error(*pair) < 1e-5 for pair in zip(ours, wanted, strict=True))
