"""A converted model under Trainer and PEFT."""

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import nlm
from tests.deferred.watch import no_logits, not_built, warns_once
from tests.integrations.test_causal import assert_same_step
from tests.integrations.tiny import batch, gradients, model_of

pytestmark = pytest.mark.filterwarnings("error:nlm did not fuse")


def with_lora(model, targets=("q_proj", "v_proj"), **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def trainer_for(model, folder, **options):
    rows = batch(8)
    data = [{name: ids[n] for name, ids in rows.items()} | {"unused": n} for n in range(8)]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3,
        learning_rate=0.1, optim="sgd", logging_steps=1, save_strategy="no", report_to=[],
        use_cpu=True, disable_tqdm=True, **options,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_training_with_accumulation_and_then_predicting(tmp_path, wrap):
    plain, ours = (trainer_for(wrap(m), tmp_path) for m in (model_of(), nlm.convert(model_of())))
    with no_logits():
        found = losses_of(ours), ours.evaluate()["eval_loss"]
    assert_close(found, (losses_of(plain), plain.evaluate()["eval_loss"]), rtol=1e-5, atol=0)
    assert_close(ours.model.state_dict(), plain.model.state_dict())
    assert_close(*(each.predict(each.eval_dataset).predictions for each in (ours, plain)))


def test_mixed_precision_builds_no_logits(tmp_path):
    plain, ours = (
        trainer_for(m, tmp_path, bf16=True) for m in (model_of(), nlm.convert(model_of()))
    )
    with no_logits():
        found = losses_of(ours)
    assert_close(found, losses_of(plain), rtol=2**-7, atol=0)
    assert ours.predict(ours.eval_dataset).predictions.dtype == "float32"


def test_label_smoothing_warns_and_is_right(tmp_path):
    models = (model_of(), nlm.convert(model_of()))
    plain, ours = (trainer_for(m, tmp_path, label_smoothing_factor=0.1) for m in models)
    with warns_once("no labels"):
        assert losses_of(ours) == losses_of(plain)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_label_smoothing_is_fused_with_a_named_head(tmp_path, kind):
    models = (model_of(kind), nlm.convert(model_of(kind), head="lm_head", strict=True))
    plain, ours = (trainer_for(m, tmp_path, label_smoothing_factor=0.1) for m in models)
    with no_logits() if kind == "llama" else not_built():  # a sum of capped logits goes row-wise
        found = losses_of(ours)
    assert_close(found, losses_of(plain), rtol=1e-5, atol=0)


def test_converting_after_peft_has_wrapped():
    plain, ours = with_lora(model_of()), nlm.convert(with_lora(model_of()), strict=True)
    assert_same_step(plain, ours)
    loss = -nlm.logprobs(ours, **batch()).logprobs.sum() / 15
    assert_close(gradients(ours, loss), gradients(plain, plain(**batch()).loss))


@pytest.mark.parametrize("head", [None, "lm_head"])
def test_a_head_in_modules_to_save_is_fused(head):
    models = (model_of(), nlm.convert(model_of(), head=head, strict=True))
    assert_same_step(*(with_lora(model, modules_to_save=["lm_head"]) for model in models))
