"""The fallback's matmuls through oneDNN, on any CPU that has it."""

import itertools

import pytest
import torch

from nlm import functional as F
from nlm.bench.timer import peak_bytes
from nlm.common import onednn
from tests.contract.checks import check
from tests.contract.ops import KL, LOGPROBS, LOSS, each

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """Every matmul suits, and is cut into many pieces."""
    calls, linear = [], onednn.linear
    for name, value in dict(FASTER=True, SIDE=16, LEAST=1, SHALLOWEST=1).items():
        monkeypatch.setattr(onednn, name, value)
    monkeypatch.setattr(onednn, "linear", lambda *args: calls.append(1) or linear(*args))
    return calls


@pytest.mark.parametrize("accumulate", [False, True])
def test_any_layout(calls, accumulate):
    def layouts(rows, columns):
        yield torch.randn(rows, columns + 3)[:, 1:-2]
        yield torch.randn(columns, rows).T
        yield torch.randn(1, columns).expand(rows, columns)

    for M, K, N in ((37, 50, 5), (1, 1, 300), (20, 1, 1)):
        for a, b in itertools.product(layouts(M, K), layouts(K, N)):
            out = torch.randn(M, N) if accumulate else torch.full((M, N), torch.nan)
            wanted = a @ b + out.nan_to_num()
            onednn.gemm(a, b, out, accumulate)
            torch.testing.assert_close(out, wanted)


@each({"loss": LOSS, "logprobs": LOGPROBS, "kl": KL})
def test_the_head_takes_it(fallback, calls, op):
    check(op, fallback, op.tensors(fallback, torch.float32))
    assert calls


def test_a_budget_keeps_it_out(fallback, calls):
    x, target = torch.randn(5, 8, requires_grad=True), torch.arange(5)
    F.linear_cross_entropy(x, x, target, memory_budget="1GiB").backward()
    assert not calls


def test_its_pieces_stay_within_their_spare_bytes():
    a, b, out = torch.randn(700, 1500).T, torch.randn(700, 600), torch.empty(1500, 600)
    peak = peak_bytes(lambda: onednn.gemm(a, b, out, False), out.device)
    assert onednn.SPARE_BYTES / 4 < peak <= onednn.SPARE_BYTES
