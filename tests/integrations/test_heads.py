"""Heads of any class, with adapters, and beside Liger."""

import copy
import io
import os
import unittest
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nlm
from tests.bench.test_peers import PEERS, installed
from tests.deferred.watch import no_logits, not_built, warns_once
from tests.integrations.scripts import Casting
from tests.integrations.test_trainer import with_lora
from tests.integrations.tiny import V, batch, gradients, model_of
from tests.kernels.versions import ROOT, python

pytestmark = pytest.mark.filterwarnings("error::nlm.LogitsBuiltWarning")
D = 8


class Capped(nn.Linear):
    def forward(self, x, cap=3.0):
        return cap * torch.tanh(super().forward(x) / cap)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(V, D)

    def forward(self, x):
        return x @ self.table.weight.T


class TwoProducts(nn.Linear):
    def forward(self, x):
        first = F.linear(x, self.weight, self.bias)
        return first + F.linear(x.flip(-1), weight=self.weight, bias=self.bias) * -0.5


class ChangedInPlace(nn.Linear):
    def forward(self, x):
        return (F.linear(x, self.weight, self.bias) + F.linear(x.sin(), self.weight)).mul_(2)


class Hooked(nn.Linear):
    def forward(self, x):
        (first := F.linear(x, self.weight, self.bias)).register_hook(lambda gradient: 2 * gradient)
        return first + F.linear(x.sin(), self.weight)


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(F.linear, x, self.weight, self.bias, use_reentrant=False)


class Dequantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, codes):
        ctx.weight = codes / 64
        return F.linear(x, ctx.weight)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


class Quantised(nn.Linear):
    def forward(self, x):
        return Dequantise.apply(x, (self.weight.detach() * 64).to(torch.int8))


HEADS = {
    "casting": lambda: Casting(D, V, bias=False).double(),
    "capped": lambda: Capped(D, V),
    "matmul": Tied,
    "two products": lambda: TwoProducts(D, V),
    "sequential": lambda: nn.Sequential(nn.Linear(D, 12), nn.GELU(), nn.Linear(12, V)),
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(D, V)),
    "parametrized subclass": lambda: parametrizations.weight_norm(Capped(D, V)),
}


def around(head):
    return nn.Sequential(nn.Embedding(V, D), head)


def step(model):
    ids = batch(6)["input_ids"]
    return gradients(model, F.cross_entropy(model(ids).mT, ids.roll(1)))


def hf_step(model):
    return gradients(model, model(**batch(6)).loss)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_of_any_class_is_fused_and_copies_pickles_and_reverts(name):
    plain = around(HEADS[name]())
    ours = nlm.convert(nlm.convert(copy.deepcopy(plain), head="1"), strict=True)
    twins = [ours, copy.deepcopy(ours)]
    if "parametrized" not in name:  # PyTorch refuses those
        torch.save(ours, file := io.BytesIO())
        twins.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    kind = parametrize.type_before_parametrizations(plain[1])
    for twin in twins:
        assert isinstance(twin[1], kind) and twin[1]._nlm.strict
        with no_logits():
            assert_close(step(twin), step(plain))
        assert parametrize.type_before_parametrizations(nlm.revert(twin)[1]) is kind
        assert_close(step(twin), step(plain), rtol=0, atol=0)


def test_a_parametrization_can_be_removed_after_converting():
    plain = around(HEADS["parametrized"]())
    ours = nlm.convert(around(HEADS["parametrized"]()), head="1")
    ours.load_state_dict(plain.state_dict())
    parametrize.remove_parametrizations(ours[1], "weight")
    with no_logits():
        assert_close(step(ours)[0], step(plain)[0])


def test_a_sum_that_was_changed_in_place_stays_row_wise():
    plain = around(ChangedInPlace(D, V))
    with not_built():
        assert_close(step(nlm.convert(copy.deepcopy(plain), head="1")), step(plain))


@pytest.mark.parametrize("kind, cause", [(Hooked, "their gradient"), (Checkpointed, "no F.linear")])
def test_a_head_that_needs_its_logits_is_right_and_warns(kind, cause):
    plain = around(kind(D, V))
    with pytest.warns(nlm.LogitsBuiltWarning, match=cause):
        assert_close(step(nlm.convert(copy.deepcopy(plain), head="1")), step(plain))


def test_arguments_reach_the_heads_forward_and_decoding_is_not_deferred():
    plain, x = Capped(D, V), torch.randn(5, D)
    ours = copy.deepcopy(plain)
    nlm.convert(ours, head=ours, strict=True)
    assert_close(ours(x=x, cap=0.5).logsumexp(1), plain(x, 0.5).logsumexp(1))
    assert type(ours(x[:1])) is torch.Tensor


def test_a_quantised_head_is_right_and_warns():
    plain, ours = model_of(), nlm.convert(model_of())
    for model in (plain, ours):
        model.lm_head.__class__ = Quantised
        model.lm_head.requires_grad_(False)
    with warns_once("may be quantised"):
        assert_close(hf_step(ours), hf_step(plain), rtol=0, atol=0)


def adapted(model, **options):
    model = with_lora(model, **{"targets": ["q_proj", "lm_head"]} | options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    return model


def with_two_adapters(model):
    model = adapted(model)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    return model


ADAPTERS = {
    "lora": adapted,
    "dropout": lambda model: adapted(model, lora_dropout=0.3).train(),
    "two": with_two_adapters,
    "tokens": lambda model: adapted(model, targets=["q_proj"], trainable_token_indices=[5, 60]),
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("first", [False, True], ids=["adapted first", "converted first"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_on_the_head_are_fused(name, first, named):
    """trl 4612, peft 2399."""

    def convert(model):
        head = model.get_output_embeddings() if named else None
        return nlm.convert(model, head=head, strict=True)

    def seeded_step(model):
        torch.manual_seed(1)
        return step_without_labels(model) if named else hf_step(model)

    kind, adapt = "qwen2" if name == "tokens" else "phi", ADAPTERS[name]
    ours = adapt(convert(model_of(kind))) if first else convert(adapt(model_of(kind)))
    with no_logits():
        found = seeded_step(ours)
    assert_close(found, seeded_step(adapt(model_of(kind))), rtol=1e-4, atol=1e-5)
    assert all(gradient.any() for gradient in found[1].values())


def step_without_labels(model):
    ids = batch(6)["input_ids"]
    return gradients(model, F.cross_entropy(model(input_ids=ids).logits.mT, ids))


def test_lora_on_a_model_of_ones_own_is_fused_and_so_is_its_merged_head():
    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["1"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain = around(nn.Linear(D, V))
    ours, plain = adapt(nlm.convert(copy.deepcopy(plain), head="1", strict=True)), adapt(plain)
    with no_logits():
        assert_close(step(ours), wanted := step(plain))
    assert_close(step(nlm.revert(copy.deepcopy(ours))), wanted, rtol=0, atol=0)
    with no_logits():
        assert_close(step(ours.merge_and_unload().requires_grad_())[0], wanted[0])


def test_lora_in_float32_on_a_bfloat16_model_is_fused():
    plain, ours = (adapted(m.bfloat16()) for m in (model_of(), nlm.convert(model_of())))
    with no_logits():
        found = hf_step(ours)
    exact = hf_step(copy.deepcopy(plain).double())

    def error(result):
        pairs = zip(result[1].values(), exact[1].values(), strict=True)
        return max((own - true).norm() / true.norm() for own, true in pairs)

    assert error(found) <= 2 * error(hf_step(plain))


@pytest.mark.parametrize("cause", ["few rows", "a hook"])
def test_lora_that_cannot_be_one_head_goes_row_wise(cause):
    results = []
    for model in (adapted(model_of()), adapted(nlm.convert(model_of(), strict=True))):
        if cause == "a hook":
            layer = model.get_output_embeddings().lora_B["default"]
            layer.register_forward_hook(lambda _, args, z: z.sin())
        results.append(lambda m=model: gradients(m, m(**batch(6 if cause == "a hook" else 2)).loss))
    with not_built():
        assert_close(results[1](), results[0](), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::nlm.LogitsBuiltWarning")
def test_dora_is_right():
    plain, ours = (adapted(m, use_dora=True) for m in (model_of(), nlm.convert(model_of())))
    assert_close(hf_step(ours), hf_step(plain), rtol=1e-4, atol=1e-5)


def beside_liger():
    """Liger patches transformers for the whole process. PyTorch stands in for its kernel."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama as patch

    def norm(x, weight, eps, *_):
        return F.rms_norm(x, weight.shape, weight, eps)

    def told():
        return unittest.TestCase().assertLogs("nlm", "WARNING")

    wanted, only_head = hf_step(model_of()), dict(rope=False, rms_norm=False, swiglu=False)
    early = nlm.convert(model_of(), strict=True)
    for first in (False, True):
        model = nlm.convert(model_of(), strict=True) if first else model_of()
        patch(model=model, **only_head | dict(rms_norm=True, fused_linear_cross_entropy=False))
        kernel = mock.patch(
            "liger_kernel.ops.rms_norm.LigerRMSNormFunction.apply", side_effect=norm
        )
        with no_logits(), kernel as normalised:
            found = hf_step(model if first else nlm.convert(model, strict=True))
        assert normalised.call_count == 3
        assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    other = model_of()
    with told() as logs:
        patch(model=nlm.convert(model_of()), **only_head)
        patch(model=other, **only_head)
        nlm.convert(other, head="lm_head")
        patch(**only_head)
        nlm.convert(model_of())
    assert ["fused_linear_cross_entropy=False" in line for line in logs.output] == [True] * 3
    with no_logits():
        assert_close(hf_step(early), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_either_order_with_liger_works_or_says_what_to_pass():
    installed("liger-kernel")
    code = f"from {__name__} import beside_liger; beside_liger(); print('passed')"
    paths = os.pathsep.join([str(ROOT), PEERS])
    assert "passed" in python("installed", "-c", code, TRITON_INTERPRET="1", PYTHONPATH=paths)
