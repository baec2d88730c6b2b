"""After `nlm.patch_trl()`, TRL's trainers give the same losses and statistics through nlm."""

import importlib
import logging
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import nlm
from nlm.deferred.gradients import DeferredHead
from nlm.integrations import trl_head
from tests.contract.checks import leaves
from tests.contract.ops import head_tensors
from tests.deferred.watch import not_built, warns_once
from tests.integrations.tiny import V, model_of

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip(trl_head.DISTILLATION)
THEIRS, THEIR_DIVERGENCE = (
    trl.kernels.ChunkedLogProbFunction,
    distillation.ChunkedDivergenceFunction,
)


@pytest.fixture(autouse=True)
def unpatched(monkeypatch):
    monkeypatch.setattr(utils, trl_head.NAME, THEIRS)
    monkeypatch.setattr(utils, trl_head.USES_KERNEL, getattr(utils, trl_head.USES_KERNEL))
    monkeypatch.setattr(distillation, trl_head.DIVERGENCE, THEIR_DIVERGENCE)


def tokenizer():
    names = ["<s>", "</s>", "<pad>", *(f"w{i}" for i in range(3, V))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(names, range(V), strict=True)))
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="<pad>",
        chat_template="{% for each in messages %}{{ each.content }}{% endfor %}",
    )  # fmt: skip


def text(seed, length):
    return "".join(f" w{3 + (seed * 7 + 5 * i) % 90}" for i in range(length))


def turn(role, content):
    return {"role": role, "content": content}


def reward(completions, **_):
    return [float(len(each) % 5) for each in completions]


PROMPTS = [{"prompt": text(i, 2 + i % 2)} for i in range(8)]
TRAINERS = {
    "SFT": lambda i: {"completion": text(i + 9, 3)},
    "DPO": lambda i: {"chosen": text(i + 9, 3), "rejected": text(i + 30, 4)},
    "KTO": lambda i: {"completion": text(i + 9, 3), "label": i % 2 == 0},
    **dict.fromkeys(("GRPO", "RLOO", "GMPO", "Distillation"), lambda i: {}),
}
WITH_LOGITS = {
    "CPO": TRAINERS["DPO"],
    "ORPO": TRAINERS["DPO"],
    "OnlineDPO": lambda i: {},
    "GKD": lambda i: {"messages": [turn("user", text(i, 3)), turn("assistant", text(i + 9, 3))]},
}
EXPERIMENTAL = {name: name.lower() for name in ("CPO", "ORPO", "GKD", "GMPO")}
EXPERIMENTAL["OnlineDPO"] = "online_dpo"
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.8}
OPTIONS = {
    "DPO": {"use_weighting": True},
    **dict.fromkeys(("GRPO", "RLOO", "GMPO"), SAMPLING | {"beta": 0.0}),
    "Distillation": {"max_completion_length": 4, "beta": 0.3},
    **dict.fromkeys(("OnlineDPO", "GKD"), {"max_new_tokens": 4}),
}


def two_steps(name, folder, convert, **options):
    rows = [row | (TRAINERS | WITH_LOGITS)[name](i) for i, row in enumerate(PROMPTS)]
    data = datasets.Dataset.from_list(rows)
    data = data.remove_columns("prompt") if name == "GKD" else data
    own = EXPERIMENTAL.get(name)
    library = importlib.import_module(f"trl.experimental.{own}") if own else trl
    config = getattr(library, f"{name}Config")(
        folder, per_device_train_batch_size=4, max_steps=2, learning_rate=0.1, optim="sgd",
        logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, bf16=False,
        disable_tqdm=True, **OPTIONS.get(name, {}),
    )  # fmt: skip
    others = {"ref_model": model_of("cohere")} if name in ("DPO", "KTO", "OnlineDPO") else {}
    if name in ("GRPO", "RLOO", "GMPO", "OnlineDPO"):
        others["reward_funcs"] = reward
    if name in ("Distillation", "GKD"):
        others["teacher_model"] = model_of("gemma2")
    model = model_of("cohere")
    for each in (model, *others.values()) if convert else ():
        if isinstance(each, torch.nn.Module):
            nlm.convert(each, **{"strict": True} | options)
    trainer = getattr(library, f"{name}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer(), **others
    )
    trainer.train()
    timed = ("time", "second", "perf", "flop", "mfu")
    logged = [
        {key: value for key, value in entry.items() if not any(word in key for word in timed)}
        for entry in trainer.state.log_history[:2]
    ]
    return logged, model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_LOGITS)
def test_trainers_that_read_logits_are_bounded_by_a_named_head(tmp_path, name):
    wanted = two_steps(name, tmp_path, convert=False)
    with mock.patch.object(DeferredHead, "apply", wraps=DeferredHead.apply) as deferred:
        found = two_steps(name, tmp_path, convert=True, head="lm_head")  # strict, if they are built
    assert deferred.called
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    with warns_once(f"{name}.*convert it with head="):
        two_steps(name, tmp_path, convert=True, strict=False)


@pytest.mark.parametrize("name", TRAINERS)
def test_two_steps_of_a_trainer(tmp_path, name):
    wanted = two_steps(name, tmp_path, convert=False)
    nlm.patch_trl()
    ours = mock.patch.object(trl_head, "linear_logprobs", wraps=trl_head.linear_logprobs)
    theirs = THEIR_DIVERGENCE if name == "Distillation" else THEIRS
    with ours as scored, mock.patch.object(theirs, "apply", side_effect=AssertionError):
        found = two_steps(name, tmp_path, convert=True)
    assert scored.call_count >= 2 and all(entry["grad_norm"] > 0 for entry in found[0])
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def scores(function, tensors, *options):
    operands = list(leaves(tensors).values())
    targets = tensors["input"].new_tensor([3, 0, 70, 9, 9]).long()
    results = function.apply(*operands, targets, 0.7, 32, *options)
    return results, torch.autograd.grad((results[0] + results[1] / 3).sum(), operands)


@pytest.mark.parametrize("cap, scale", [(None, 1.0), (None, 0.4), (3.0, 0.4)])
def test_every_statistic_is_trls(route, cap, scale):
    tensors = {name: t.to(route.device) for name, t in head_tensors(5, 16, 75, 3.0).items()}
    tensors["linear_bias"][3] = 30
    nlm.patch_trl(memory_budget="64MiB")
    found = scores(getattr(utils, trl_head.NAME), tensors, cap, scale)
    assert ("nlm_exponentials" in route.launched) == route.kernels and found[0][4].any()
    assert_close(found, scores(THEIRS, tensors, cap, scale), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("scales_and_caps", [(), (0.4, 3.0, 1.5, 2.0)])
def test_the_distillation_loss_is_trls(beta, scales_and_caps):
    def step():
        student = list(leaves(head_tensors(5, 16, 75, 3.0)).values())
        teacher = [each.detach().flip(0) for each in head_tensors(5, 12, 75, 3.0).values()]
        function = getattr(distillation, trl_head.DIVERGENCE)
        results = function.apply(*student, *teacher, beta, 2.0, *scales_and_caps)
        return results, torch.autograd.grad(results[0] @ torch.arange(5.0), student)

    torch.manual_seed(0)
    wanted = step()
    nlm.patch_trl()
    torch.manual_seed(0)
    with mock.patch.object(THEIR_DIVERGENCE, "apply", side_effect=AssertionError):
        assert_close(step(), wanted, rtol=1e-4, atol=1e-5)


def test_trls_kernel_is_kept_from_deferred_logits(monkeypatch):
    monkeypatch.setattr(utils, trl_head.USES_KERNEL, lambda *_: True)  # as on a GPU
    nlm.patch_trl()
    head, x, ids = nlm.DeferredLinear(8, V), torch.randn(2, 5, 8), torch.randint(V, (2, 5))
    with not_built():
        found = utils.selective_log_softmax(head(x), ids)
    real = torch.nn.Linear.forward(head, x)
    assert_close(found, real.log_softmax(-1).gather(-1, ids[..., None])[..., 0])
    assert getattr(utils, trl_head.USES_KERNEL)(real, ids, None)


def test_another_distillation_loss_is_left_with_a_warning(monkeypatch):
    monkeypatch.setattr(distillation, trl_head.DIVERGENCE, torch.autograd.Function)
    with pytest.warns(UserWarning, match="leaves DistillationTrainer to TRL"):
        nlm.patch_trl()
    assert getattr(utils, trl_head.NAME) is not THEIRS


def test_what_nlm_does_not_serve_goes_to_trl_with_one_warning():
    tensors, support = head_tensors(5, 16, 75, 3.0), torch.tensor([[0, 3, 9, 70]] * 5)
    nlm.patch_trl()
    nlm.patch_trl()
    options = (None, 1.0, ("entropy",), support)
    with pytest.warns(UserWarning, match="support_ids") as caught:
        found = [scores(getattr(utils, trl_head.NAME), tensors, *options) for _ in range(2)]
    assert len(caught) == 1
    assert_close(found[1], scores(THEIRS, tensors, *options), rtol=0, atol=0)


@pytest.mark.parametrize("other", [None, torch.autograd.Function])
def test_another_interface_is_refused(monkeypatch, other):
    monkeypatch.setattr(utils, trl_head.NAME, other)
    with pytest.raises(RuntimeError, match="has another head than 1.20"):
        nlm.patch_trl()
    assert getattr(utils, trl_head.NAME) is other


def test_convert_tells_of_it(caplog):
    with caplog.at_level(logging.WARNING, "nlm"):
        nlm.convert(model_of())
        nlm.patch_trl()
        nlm.convert(model_of())
    assert caplog.text.count("nlm.patch_trl()") == 1
