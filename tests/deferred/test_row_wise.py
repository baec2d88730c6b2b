"""Any loss that treats each row alone gives plain PyTorch's results, and is never built."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nlm
from nlm.deferred import call
from tests.deferred.watch import counting_gemms, counting_passes, not_built, warns_once

pytestmark = pytest.mark.filterwarnings("error::nlm.LogitsBuiltWarning")
B, T, D, V = 4, 13, 16, 50


class Step:
    """A student, a teacher, and a learned temperature."""

    def __init__(self, sizes=(B, T, D, V), dtype=torch.float32, device="cpu", **options):
        torch.manual_seed(0)
        *tokens, features, classes = sizes
        like = {"dtype": dtype, "device": device}
        self.head = nlm.DeferredLinear(features, classes, **like, **options)
        self.teacher = nlm.DeferredLinear(features, classes, **like, **options).requires_grad_(
            False
        )
        self.x = (3 * torch.randn(*tokens, features, **like)).requires_grad_()
        self.y = torch.randint(classes, tokens, device=device)
        self.scale = torch.tensor(1.5, **like, requires_grad=True)

    def taught(self):
        with torch.no_grad():
            return self.forward(self.teacher, self.x)

    def run(self, loss, plain=False):
        self.forward = nn.Linear.forward if plain else nlm.DeferredLinear.forward
        value = loss(self.forward(self.head, self.x), self)
        leaves = [self.x, *self.head.parameters(), self.scale]
        return value, torch.autograd.grad(value, leaves, materialize_grads=True)


def flat(z, s, **options):
    return F.cross_entropy(z.flatten(0, 1), s.y.flatten(), **options)


def picked(z, s):
    return z.gather(-1, s.y[..., None]).flatten()


def entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()


def jensen_shannon(z, s):
    p, q = z.log_softmax(-1), s.taught().log_softmax(-1)
    mixture = torch.logaddexp(p, q) - math.log(2)
    return sum(F.kl_div(mixture, each, reduction="batchmean", log_target=True) for each in (p, q))


def transducer(z, s):
    log_p = z.log_softmax(-1)
    return -torch.logaddexp(picked(log_p, s), log_p[..., 0].flatten()).mean()


def policy(z, s):
    distribution = torch.distributions.Categorical(logits=z, validate_args=False)
    return -distribution.log_prob(s.y).mean() - 0.1 * distribution.entropy().mean()


POST_TRAINING = {
    "entropy bonus": lambda z, s: -picked(z.log_softmax(-1), s).mean() - 0.1 * entropy(z),
    "KL": lambda z, s: F.kl_div(z.log_softmax(-1), s.taught().softmax(-1), reduction="batchmean"),
    "Jensen-Shannon": jensen_shannon,
    "focal": lambda z, s: (
        flat(z, s, reduction="none") * (1 - picked(z.softmax(-1), s)) ** 2
    ).mean(),
    "reweighted": lambda z, s: (
        flat(z, s, reduction="none") * picked(z.softmax(-1), s).detach()
    ).sum(),
    "sigmoid cap": lambda z, s: flat(20 * ((z + 4) / 6).sigmoid(), s),
    "learned temperature": lambda z, s: flat(z / s.scale, s),
    "transducer": transducer,
}
LOSSES = POST_TRAINING | {
    "Categorical": policy,
    "entropy by logsumexp": lambda z, s: (z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)).mean(),
    "logged mean": lambda z, s: flat(z, s) + z[:2].detach().mean() + z.detach().sum() / 99,
    "logged extremes": lambda z, s: (
        flat(z, s) + z.detach().abs().max() + z.isnan().any() + (z > 0).sum() + z.detach().amin()
    ),
    "z-loss": lambda z, s: flat(z, s) + z.logsumexp(-1).square().mean(),
    "gather - logsumexp": lambda z, s: (z.logsumexp(-1).flatten() - picked(z, s)).mean(),
    "shifted": lambda z, s: entropy(z.clamp(max=2)[:, :-1]) + entropy(z[:, 1:].transpose(0, 1)),
    "masked": lambda z, s: entropy(z[s.y > 9]) + entropy(z[[0, 0, 2]]),
    "classes second": lambda z, s: F.cross_entropy(z.mT.sigmoid(), s.y, ignore_index=3),
    "soft targets": lambda z, s: F.cross_entropy(
        z[0], s.taught()[1].softmax(-1), label_smoothing=0.1
    ),
    "real teacher": lambda z, s: F.kl_div(
        z.log_softmax(-1), nn.Linear.forward(s.teacher, s.x.detach()).softmax(-1), reduction="sum"
    ),
    "class weights": lambda z, s: flat(z.abs(), s, weight=s.teacher.bias.abs(), ignore_index=3),
    "class scales": lambda z, s: flat(z * s.head.bias * s.x[..., :1], s),
    "statistics": lambda z, s: (z.var(-1) + z.std(axis=2) + z.norm(dim=-1) + z.mean(-1)).mean(),
    "max and topk": lambda z, s: (z.max(-1).values * z.topk(3).values.sum(-1)).mean(),
    "margin": lambda z, s: (z - picked(z, s).view(B, T, 1) + 1).relu().mean((1, 2)).sum(),
    "regression": lambda z, s: F.mse_loss(z, s.taught()),
    "in place": lambda z, s: flat(z.add_(1).sigmoid_(), s),
    "column alone": lambda z, s: z[..., 3].square().mean(),
    "loop over a column": lambda z, s: sum(
        each.exp().sum() * t for t, each in enumerate(z.log_softmax(-1)[..., 0].unbind(1))
    ),
    "raw column": lambda z, s: (z[..., 3] * z[..., [1, -1]].sum(-1)).mean(),
}


@pytest.fixture(params=["stored", "recomputed"])
def blocks(request, monkeypatch):
    """Blocks of 16 rows, which are stored or are made again."""
    monkeypatch.setattr(call, "CPU_BLOCK", 1)
    monkeypatch.setattr(call, "GPU_BLOCK", 1)
    if request.param == "recomputed":
        monkeypatch.setattr(call, "default_limit", lambda device: 1)
    return request.param


@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(blocks, name):
    step = Step(dtype=torch.float64, strict=True)
    with not_built():
        found = step.run(LOSSES[name])
    assert_close(found, step.run(LOSSES[name], plain=True))


@pytest.mark.parametrize("name", POST_TRAINING)
def test_beside_each_backend(route, name):
    step = Step(device=route.device, strict=True)
    assert_close(step.run(LOSSES[name]), step.run(LOSSES[name], plain=True), rtol=1e-4, atol=1e-5)


def test_a_learned_temperature_with_backward_under_autocast(route):
    step, loss = Step(device=route.device, strict=True), LOSSES["learned temperature"]
    with torch.autocast(route.device, torch.bfloat16):
        assert_close(step.run(loss), step.run(loss, plain=True), rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("name", [*POST_TRAINING, "z-loss", "gather - logsumexp"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_16_bits_have_pytorchs_dtypes_and_no_more_error(blocks, name, autocast):
    step = Step(dtype=torch.bfloat16)
    wide = copy.deepcopy(step)
    wide.head, wide.teacher = wide.head.float(), wide.teacher.float()
    wide.x, wide.scale = wide.x.float(), wide.scale.float()
    _, exact = wide.run(LOSSES[name], plain=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, plain = (
            (wide if autocast else step).run(LOSSES[name], each) for each in (False, True)
        )
    assert ours[0].dtype == plain[0].dtype
    for mine, theirs, wanted in zip(ours[1], plain[1], exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - wanted).norm() <= 2 * (theirs - wanted).norm() + 4 * 2**-9 * wanted.norm()


def test_logits_that_fit_are_made_once(blocks):
    with counting_gemms() as rows:
        Step().run(lambda z, s: entropy(z) + z.var(-1).sum())
    assert rows == ([16] * 4 if blocks == "stored" else [16, 16, 16, 4] * 3)


@pytest.mark.parametrize("name", ["focal", "reweighted", "transducer"])
def test_a_second_read_of_the_softmax_takes_no_second_pass(name):
    with counting_passes() as rows:
        Step().run(LOSSES[name])
    assert rows == [B * T]


def test_a_loss_beside_a_row_wise_term_is_fused_and_no_second_matrix_is_stored():
    with counting_passes() as rows, mock.patch.object(call.HeadCall, "store") as store:
        Step().run(lambda z, s: flat(z, s) + entropy(z))
    assert rows == [B * T] and not store.called


def test_every_view_has_the_same_bits(blocks):
    step = Step((7, 11, 300, 301))
    with torch.no_grad():
        z = step.head(step.x.repeat(2, 1, 1))
        last, top = z[:, -1].max(-1).values, z.topk(5).values
        assert torch.equal((z >= top[..., -1:]).sum(-1), torch.full((14, 11), 5))
        assert torch.equal(torch.cat([z]).topk(5).values, top) and torch.equal(last, top[:, -1, 0])


@pytest.mark.parametrize("normalise", [torch.log_softmax, torch.softmax])
@pytest.mark.parametrize("gathers_first", [False, True])
def test_a_fused_entry_equals_the_one_that_a_comparison_sees(blocks, normalise, gathers_first):
    step = Step()
    z = normalise(step.head(step.x), -1)
    best = nn.Linear.forward(step.head, step.x).argmax(-1, keepdim=True)
    reads = [lambda: z.amax(-1, keepdim=True), lambda: z.gather(-1, best)]
    first, second = (read() for read in (reads[::-1] if gathers_first else reads))
    assert torch.equal(first, second) and ((z == first).sum(-1) == 1).all()


def test_classes_that_no_gather_names_get_no_gradient():
    step = Step()
    step.y %= 20
    _, (_, dw, db, _) = step.run(
        lambda z, s: (picked(z, s) * z[..., 20:25].sum(-1).flatten()).sum()
    )
    assert dw[:25].any() and not dw[25:].any() and not db[25:].any()
    _, (_, dw, _, _) = step.run(lambda z, s: (picked(z, s) * picked(z, s).exp()).sum())
    assert dw[:20].any() and not dw[20:].any()


def test_a_mean_over_no_targets_is_nan_with_no_gradient():
    step = Step()
    step.y.fill_(-100)
    loss = LOSSES["sigmoid cap"]
    assert_close(step.run(loss), step.run(loss, plain=True), equal_nan=True)


def test_two_heads_both_learn(blocks):
    step = Step()
    step.teacher.requires_grad_()
    results = []
    for forward in (nlm.DeferredLinear.forward, nn.Linear.forward):
        p, q = (forward(head, step.x).log_softmax(-1) for head in (step.head, step.teacher))
        loss = F.kl_div(p, q, log_target=True, reduction="batchmean")
        results.append(torch.autograd.grad(loss, [step.x, step.head.weight, step.teacher.weight]))
    assert_close(*results)


@pytest.mark.parametrize(
    "loss, cause",
    [
        (lambda z, s: z.softmax(-1).mean(0).square().sum(), "applies mean"),
        (lambda z, s: z.exp().cumsum(1).mean(), "applies cumsum"),
        (lambda z, s: (z * s.x[..., :1].repeat(1, 1, V)).mean(), "applies mul"),
        (lambda z, s: z[0].sigmoid_().sum(), "applies sigmoid_"),
    ],
)
def test_what_mixes_rows_is_built_and_names_its_op_and_line(loss, cause):
    step = Step()
    with warns_once(cause) as caught:
        found = step.run(loss)
    assert (caught[0].filename, caught[0].lineno) == (__file__, loss.__code__.co_firstlineno)
    assert_close(found, step.run(loss, plain=True))


@pytest.mark.parametrize(
    "split",
    [
        lambda z: z.chunk(2, axis=1),
        lambda z: torch.split(z, [3, 0, 10], dim=-2),
        lambda z: z.unbind(axis=1),
        lambda z: z.tensor_split(indices=[5, 2], axis=1),
        lambda z: z.split(split_size=20, dim=2),
    ],
)
def test_a_split_takes_any_of_pytorchs_arguments(split):
    def loss(z, s):
        return sum(part.numel() * part.sin().sum() for part in split(z) if part.numel())

    step = Step(dtype=torch.float64)
    assert_close(step.run(loss), step.run(loss, plain=True))


def test_a_column_is_a_view_and_many_are_built_at_once():
    def loss(z, s):
        z = z.log_softmax(-1).clone()
        before = z[..., 2].sum()
        z[..., 2].zero_()
        return before + z[..., 2].sum() + z.exp().sum()

    step = Step(dtype=torch.float64)
    with warns_once("applies zero_"):
        assert_close(step.run(loss), step.run(loss, plain=True))
    with warns_once("applies sum"), counting_gemms() as rows:
        step.run(lambda z, s: sum(each.sum() for each in z.unbind(-1)))
    assert len(rows) <= 2


def test_a_tensor_of_entries():
    step = Step()
    with torch.no_grad():
        z, real = step.head(step.x), nn.Linear.forward(step.head, step.x)
        assert_close(torch.tensor([z[0, -1, 7], z[0, -1, 9]]), real[0, -1, [7, 9]])
