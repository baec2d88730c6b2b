"""Losses as people write them give plain PyTorch's results, without their logits."""

import copy
import gc
import io
import logging
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nlm
from nlm.bench.timer import peak_bytes
from tests.deferred.watch import counting_passes, no_logits, warns_once

pytestmark = pytest.mark.filterwarnings("error::nlm.LogitsBuiltWarning")
B, T, D, V = 3, 6, 16, 50


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, V), y.reshape(-1), **options)


def picked(z, y):
    return z.gather(-1, y.clamp(min=0)[..., None])[..., 0]


def in_chunks(z, y):
    pairs = zip(z.split(2, 1), y.split(2, 1), strict=True)
    return sum(flat(*pair, reduction="sum") for pair in list(pairs)[:-1])


def smoothed(z, y):
    log_p = -F.log_softmax(z, dim=-1)
    return picked(log_p, y).mean() + log_p.sum(-1, dtype=torch.float32).mean() / V


LOSSES = {
    "nanoGPT": lambda z, y: F.cross_entropy(z.view(-1, z.size(-1)), y.view(-1)),
    "word_language_model": lambda z, y: nn.NLLLoss()(F.log_softmax(z.view(-1, V), 1), y.view(-1)),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous().float(), y[..., 1:]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "masked": lambda z, y: F.cross_entropy(z[y > 9], y[y > 9], y.new_ones(V).to(z.dtype).cumsum(0)),
    "chunks": in_chunks,
    "gather": lambda z, y: -picked(z.log_softmax(-1), y).mean(),
    "gather - logsumexp": lambda z, y: (z.logsumexp(-1) - picked(z, y)).mean(),
    "capped": lambda z, y: flat(torch.tanh(z.div_(3)) * 3, y),
    "biased": lambda z, y: flat(z * 0.5 + torch.linspace(-2, 2, V, device=z.device), y),
    "z-loss": lambda z, y: flat(z, y) + 0.1 * z.logsumexp(-1).square().mean(),
    "smoothed": smoothed,
    "checkpointed": lambda z, y: checkpoint(lambda z: flat(z, y).exp(), z, use_reentrant=False),
}


def operands(device="cpu", **options):
    torch.manual_seed(0)
    head = nlm.DeferredLinear(D, V, **options).to(device)
    x, y = 3 * torch.randn(B, T, D), torch.randint(V, (B, T))
    y[0, :2] = -100
    return head, x.to(device).requires_grad_(), y.to(device)


def step(loss, head, x, y, forward=None):
    value = loss((forward or type(head).forward)(head, x), y)
    return value, torch.autograd.grad(value, [x, *head.parameters()])


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(route, name):
    given = operands(route.device, strict=True)
    with no_logits():
        found = step(LOSSES[name], *given)
    assert ("nlm_exponentials" in route.launched) == route.kernels
    assert_close(found, step(LOSSES[name], *given, nn.Linear.forward), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_16_bits_have_pytorchs_dtypes_and_no_more_error(name, autocast):
    head, x, y = operands()
    head, x = head.bfloat16(), x.bfloat16()
    _, exact = step(LOSSES[name], copy.deepcopy(head).float(), x.float(), y, nn.Linear.forward)
    head, x = (head.float(), x.float()) if autocast else (head, x)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, plain = (step(LOSSES[name], head, x, y, each) for each in (None, nn.Linear.forward))
    assert ours[0].dtype == plain[0].dtype
    for mine, theirs, wanted in zip(ours[1], plain[1], exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - wanted).norm() <= 2 * (theirs - wanted).norm()


def test_gather_minus_logsumexp_of_confident_rows_in_bfloat16():
    head, _, y = operands(bias=False)
    head, y = head.bfloat16(), y.clamp(min=0)
    x, loss = (60 * head.weight[y]).detach().requires_grad_(), LOSSES["gather - logsumexp"]
    [found, _] = step(lambda z, y: loss(z.float(), y), head, x, y)[1]
    [wanted, _] = step(loss, head.double(), x.double(), y, nn.Linear.forward)[1]
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("z_loss", [0.0, 0.1])
@pytest.mark.parametrize("small", [0, 2**18])
def test_a_loss_its_z_loss_and_its_accuracy_share_one_pass(monkeypatch, z_loss, small):
    def loss(z, y):
        total = flat(z, y) + (z_loss and z_loss * z.logsumexp(-1).square().mean())
        return total + (z.argmax(-1) * y).sum()

    monkeypatch.setattr(fused, "SMALL", small)
    given = operands()
    first = step(loss, *given)  # from which a large head learns what is read
    with counting_passes() as rows:
        second = step(loss, *given)
    assert sum(rows) == B * T
    assert_close((first, second), (step(loss, *given, nn.Linear.forward),) * 2)


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="a large loss takes its route from the step before"
)
def test_the_first_step_has_the_bits_of_the_second():
    given = operands()
    assert_close(step(LOSSES["z-loss"], *given), step(LOSSES["z-loss"], *given), rtol=0, atol=0)


def test_accuracy_after_the_optimisers_step_is_that_of_the_loss():
    head, x, y = operands()
    step(lambda z, y: flat(z, y) + z.argmax(-1).sum(), head, x, y)
    z, wanted = head.eval()(x), nn.Linear.forward(head, x).argmax(-1)
    flat(z, y.clamp(min=0)).backward()
    head.weight.data.neg_()
    assert torch.equal(z.argmax(-1), wanted)
    for use in (torch.sum, lambda z: flat(z, y)):
        with pytest.raises(RuntimeError, match="weights have changed"):
            use(z)


def test_a_changed_input_is_refused_or_was_copied():
    head, x, _ = operands()
    with torch.no_grad():
        wanted, quiet = nn.Linear.forward(head, x), head(x)
    trained = head.eval()(x)
    x.detach().zero_()
    assert torch.equal(quiet, wanted)
    with pytest.raises(RuntimeError, match="input has changed"):
        trained.sum()


def test_building_warns_once_in_training_or_raises():
    head, x, _ = operands()
    with warns_once("applies topk") as caught:
        assert head(x).topk(2)[0].shape == head(x).topk(2)[0].shape == (B, T, 2)
    assert caught[0].filename == __file__
    with torch.no_grad():
        head(x).std()
    for _ in range(2):
        with pytest.raises(nlm.LogitsBuiltWarning, match="applies max"):
            head(x).max()
    with pytest.raises(RuntimeError, match="applies softmax"):
        operands(strict=True)[0](x).softmax(-1)


def test_a_slice_builds_only_its_rows_and_decoding_is_not_deferred():
    head, x, _ = operands()
    with torch.no_grad(), mock.patch("nlm.deferred.call.linear", wraps=F.linear) as linear:
        last = head(x)[:, -1].softmax(-1)
        assert [call.args[0].shape for call in linear.call_args_list] == [(B, D)]
        assert type(decoded := head(x[:, -1])) is torch.Tensor
    assert_close(last, decoded.softmax(-1))


def test_a_dispatch_mode_leaves_it_fused():
    with no_logits(), FlopCounterMode(display=False) as counter:
        step(LOSSES["capped"], *operands())
    assert counter.get_total_flops() == 6 * B * T * D * V


def test_peak_memory_is_a_quarter_of_pytorchs():
    head = nlm.DeferredLinear(16, 32_000, bias=False)
    x, y = torch.randn(1024, 16, requires_grad=True), torch.arange(1024)
    ours, plain = (
        peak_bytes(lambda each=each: step(F.cross_entropy, head, x, y, each), x.device)
        for each in (None, nn.Linear.forward)
    )
    assert ours < plain / 4


def test_a_loss_that_is_kept_holds_no_operand_and_needs_no_collection():
    head, x, y = operands()
    gc.disable()
    try:
        z = head(x)
        call, loss = weakref.ref(z.held.content.call), LOSSES["z-loss"](z, y)
        loss.backward()
        del z
        assert call() is None and loss.grad_fn is not None
    finally:
        gc.enable()


def test_compiling_the_head_or_the_loss_is_right():
    head, x, y = operands()
    wanted = step(flat, head, x, y, nn.Linear.forward)
    torch.compiler.reset()
    with warns_once("torch.compile"):
        compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
        assert_close(step(flat, head, x, y, lambda _, x: compiled(x)), wanted)
    with warnings.catch_warnings(action="ignore"):
        assert_close(step(torch.compile(flat, backend="aot_eager"), head, x, y), wanted)


def own_gpt():
    model = nn.ModuleDict({"wte": nn.Embedding(V, D), "mlp": nn.Linear(D, D)})
    model["lm_head"], model["draft"] = nn.Linear(D, V, bias=False), nn.Linear(D, V)
    model["lm_head"].weight = model["wte"].weight
    return model


def test_convert_takes_heads_by_name_or_as_modules():
    model = own_gpt()
    keys = list(model.state_dict())
    nlm.convert(model, head=["lm_head", model["draft"]], memory_budget="1GiB")
    torch.save(nlm.convert(model, strict=True), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [type(m) for m in loaded.values()][1:] == [nn.Linear, *[nlm.DeferredLinear] * 2]
    assert loaded["lm_head"].weight is loaded["wte"].weight and list(loaded.state_dict()) == keys
    assert (loaded["draft"]._nlm.budget, loaded["draft"]._nlm.strict) == (2**30, True)


def test_convert_names_the_likely_heads(caplog):
    with caplog.at_level(logging.WARNING, "nlm"):
        assert type(nlm.convert(own_gpt(), strict=True)["lm_head"]) is nn.Linear
    assert "head='lm_head' or head='draft'" in caplog.text
    with pytest.raises(ValueError, match=r"no module of the model; its head may be 'lm_head'"):
        nlm.convert(own_gpt(), head="output")
    for head, cause in (("wte", "is a Embedding"), (3, "is a int")):
        with pytest.raises(TypeError, match=cause):
            nlm.convert(own_gpt(), head=head)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="needs torch 2.13")
def test_convert_takes_torchs_loss_module(route):
    plain = nn.LinearCrossEntropyLoss(D, V, bias=True, label_smoothing=0.1, weight=torch.rand(V))
    plain, (_, x, y) = plain.to(route.device), operands(route.device)
    ours = nlm.convert(copy.deepcopy(plain), strict=True)
    losses = [module(x.flatten(0, 1), y.flatten()) for module in (ours, plain)]
    assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in losses))
    assert ("nlm_exponentials" in route.launched) == route.kernels
