"""Losses as people write them give plain PyTorch's results, without their logits."""

import copy
import gc
import io
import logging
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nlm
from nlm.bench.timer import peak_bytes
from tests.deferred.watch import counting_gemms, counting_passes, no_logits, not_built, warns_once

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
    "probability": lambda z, y: picked(z.softmax(-1), y).mean(),
    "take_along_dim": lambda z, y: z.log_softmax(-1).take_along_dim(y[..., None] % V, 2).mean(),
    "rows and ids": lambda z, y: z.view(-1, V).log_softmax(-1)[range(B * T), y.view(-1) % V].mean(),
    "padded": lambda z, y: F.cross_entropy(9 * torch.tanh(z[..., :-3].float() / 9).mT, y % (V - 3)),
    "logsumexp": lambda z, y: z.logsumexp(-1).square().mean(),
    "capped": lambda z, y: flat(torch.tanh(z.div_(3)) * 3, y),
    "biased": lambda z, y: flat(z * 0.5 + torch.linspace(-2, 2, V, device=z.device), y),
    "smoothed": smoothed,
    "checkpointed": lambda z, y: checkpoint(lambda z: flat(z, y).exp(), z, use_reentrant=False),
}


def z_loss(z, y):
    return flat(z, y) + 0.1 * z.logsumexp(-1).square().mean()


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
    x = (60 * head.weight[y]).detach().requires_grad_()

    def loss(z, y):
        return (z.logsumexp(-1) - picked(z, y)).mean()

    [found, _] = step(lambda z, y: loss(z.float(), y), head, x, y)[1]
    [wanted, _] = step(loss, head.double(), x.double(), y, nn.Linear.forward)[1]
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_z_loss_takes_its_values_from_the_losss_pass():
    head, x, y = operands()
    y = y.clamp(min=0)
    with counting_passes() as rows, not_built():
        found = step(z_loss, head, x, y)
    assert rows == [B * T]
    assert_close(found, step(z_loss, head, x, y, nn.Linear.forward))


def test_only_the_rows_that_a_loss_ignored_cost_a_second_pass():
    with counting_passes() as rows:
        step(z_loss, *operands())
    assert rows == [B * T - 2, 2]


@pytest.mark.parametrize("loss", [z_loss, lambda z, y: flat(z, y) + z.argmax(-1).sum(), flat])
def test_the_first_step_has_the_bits_of_the_second(loss):
    given = operands()
    first = step(loss, *given)
    step(lambda z, y: z_loss(z, y) + z.argmax(-1).sum(), *given)
    assert_close(first, step(loss, *given), rtol=0, atol=0)


@pytest.mark.parametrize("entry", [torch.inf, torch.nan])
@pytest.mark.parametrize("after_loss", [False, True])
def test_rows_that_are_not_finite_have_pytorchs_logsumexp_and_argmax(route, entry, after_loss):
    head, x, y = operands(route.device)
    head.bias.data[[7, 30]] = entry
    results = []
    for z in (head(x), nn.Linear.forward(head, x)):
        if after_loss:
            flat(z, y)
        results.append((z.logsumexp(-1), z.argmax(-1)))
    assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("name", ["wide bias", "finite mask"])
def test_a_float32_bias_on_a_16_bit_head_is_not_rounded(route, name):
    head, x, y = operands(route.device, bias=False)
    dtype = torch.bfloat16 if name == "wide bias" else torch.float16
    head, x, y = head.to(dtype), x.to(dtype), y.clamp(min=0)
    bias = torch.randn(V, device=x.device) - 100
    if name == "finite mask":
        bias = torch.zeros_like(bias).index_fill(0, y[0, 0], -1e9)
    wanted = flat(F.linear(x.double(), head.weight.double()) + bias, y, reduction="none")
    with no_logits():
        losses = flat(head(x).float() + bias, y, reduction="none")
        scores = -picked((head(x).float() + bias).log_softmax(-1), y).flatten()
    assert_close((losses, scores), (wanted.float(),) * 2, rtol=1e-6, atol=4 * 2**-24 * 110)


def test_narrow_class_weights_beside_a_penalty_under_autocast():
    head, x, y = operands()
    weight = torch.rand(V).bfloat16()

    @torch.autocast("cpu", torch.bfloat16)
    def loss(forward):
        z = forward(head, x)
        return flat(z, y, weight=weight) + 0.01 * z.pow(2).mean()

    results = [loss(forward) for forward in (type(head).forward, nn.Linear.forward)]
    assert_close(*((r, torch.autograd.grad(r, x)) for r in results), rtol=0.02, atol=1e-3)


def test_building_warns_once_in_training_or_raises():
    head, x, _ = operands()
    with warns_once("applies sort") as caught:
        assert head(x).sort()[0].shape == (2 * head(x).exp()).sort()[0].shape == (B, T, V)
    assert caught[0].filename == __file__
    with torch.no_grad():
        head(x).std()
    for _ in range(2):
        with pytest.raises(nlm.LogitsBuiltWarning, match="applies max"):
            head(x).max()
    with pytest.raises(RuntimeError, match="applies softmax"):
        operands(strict=True)[0](x).softmax(0)


def test_a_slice_builds_only_its_rows_and_decoding_is_not_deferred():
    head, x = nlm.DeferredLinear(D, V, memory_budget=2**16), torch.randn(B, 1000, D)
    with torch.no_grad(), counting_gemms() as rows:
        last = head(x)[:, -1].softmax(-1) + 0
    assert rows == [32]  # the least that a GEMM is padded to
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
        call, loss = weakref.ref(z.held.content.calls[0]), z_loss(z, y)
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
