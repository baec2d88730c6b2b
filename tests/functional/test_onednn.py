"""The fallback's matmuls through oneDNN, on any CPU that has it."""

import itertools

import pytest
import torch

from nlm import functional as F
from nlm.bench.timer import peak_bytes
from nlm.common import onednn
from nlm.fallback.head import coarse_logits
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


@each({"loss": LOSS, "logprobs": LOGPROBS})
def test_gradients_in_native_bfloat16(fallback, calls, monkeypatch, op):
    used, gemm = [], onednn.bfloat16_gemm
    monkeypatch.setattr(onednn, "FAST_BFLOAT16", True)
    monkeypatch.setattr(onednn, "NATIVE_DTYPES", {torch.bfloat16})
    monkeypatch.setattr(onednn, "bfloat16_gemm", lambda *args: used.append(1) or gemm(*args))
    check(op, fallback, op.tensors(fallback, torch.bfloat16, (70, 40, 131)))
    assert used


@pytest.fixture
def vouched(monkeypatch):
    """What each try at 16-bit logits said of itself."""
    said, fill = [], coarse_logits.fill
    monkeypatch.setattr(onednn, "NATIVE_DTYPES", {torch.bfloat16})
    monkeypatch.setattr(coarse_logits, "fill", lambda *args: said.append(fill(*args)) or said[-1])
    return said


def far_from_zero(spread):
    """As distilgpt2's logits are, which bfloat16 would round by up to 0.25."""
    x, weight = torch.randn(5, 256), torch.randn(4096, 256) * spread / 16
    x[:, 0], weight[:, 0] = 10, -10
    x, weight, bias = x.bfloat16(), weight.bfloat16(), torch.randn(4096).bfloat16()
    return (x, weight), bias, (x.double() @ weight.double().T + bias.double()).log_softmax(-1)


@pytest.mark.parametrize("spread, native", [(3, True), (30, False)])
def test_topk_of_16_bit_logits_has_the_exact_classes(fallback, vouched, spread, native):
    operands, bias, exact = far_from_zero(spread)
    found, wanted = F.linear_topk(*operands, 50, linear_bias=bias), exact.topk(50)
    assert vouched == [native] and torch.equal(found.indices, wanted.indices)
    torch.testing.assert_close(found[0].double(), wanted.values, rtol=0, atol=2e-3)


def test_softmax_and_samples_of_16_bit_logits(fallback, vouched):
    operands, bias, exact = far_from_zero(3)
    plain = torch.nn.functional.linear(*operands, bias).softmax(-1)
    ours = F.linear_softmax(*operands, linear_bias=bias)
    assert (ours - exact.exp()).norm() < (plain - exact.exp()).norm() / 4
    greedy = F.linear_sample(*operands, linear_bias=bias, top_k=1)
    assert torch.equal(greedy.tokens, exact.argmax(-1)) and vouched == [True, True]
    drawn = F.linear_sample(*operands, linear_bias=bias, top_k=50)
    for tokens, logprobs in (greedy, drawn):
        wanted = exact.gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(logprobs.double(), wanted, rtol=0, atol=2e-3)


def test_ties_that_16_bit_logits_cannot_settle_are_taken_again(fallback, vouched):
    x, weight = torch.ones(1, 256).bfloat16(), torch.zeros(4096, 256).bfloat16()
    weight[1::2, 0], weight[1::2, 1] = 8, torch.randperm(2048) / 2**17
    found = F.linear_topk(x, weight, 1)
    assert vouched == [False] and weight[found.indices[0, 0], 1] == weight[:, 1].max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens, tries", [(1, [True]), (5, [])])
def test_decoding_without_16_bit_instructions(fallback, vouched, monkeypatch, dtype, tokens, tries):
    """One token still takes the 16-bit GEMM. More widen the weight, here in two pieces."""
    monkeypatch.setattr(onednn, "NATIVE_DTYPES", set())
    monkeypatch.setattr("nlm.common.gemm._upcast_gemm", None)
    (x, weight), bias, _ = far_from_zero(3)
    x, weight, bias = x[:tokens].to(dtype), weight.to(dtype), bias.to(dtype)
    exact = (x.double() @ weight.double().T + bias.double()).log_softmax(-1)
    found, wanted = F.linear_topk(x, weight, 50, linear_bias=bias), exact.topk(50)
    assert vouched == tries and torch.equal(found.indices.sort()[0], wanted.indices.sort()[0])
    torch.testing.assert_close(found.logprobs.double(), wanted.values, rtol=0, atol=2e-3)
    torch.testing.assert_close(exact.gather(1, found.indices), wanted.values, rtol=0, atol=2e-4)
