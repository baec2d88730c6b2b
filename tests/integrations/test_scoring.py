"""`nlm.logprobs` scores each label from the position that predicts it."""

import warnings

import peft
import pytest
import torch
import transformers
from torch.nn.functional import pad
from torch.testing import assert_close

import nlm
from tests.integrations.tiny import batch, model_of, other_kind

pytestmark = pytest.mark.filterwarnings("error::nlm.LogitsBuiltWarning")
IDS = batch()["input_ids"]


def next_logprobs(logits):
    return logits[:, :-1].log_softmax(-1).gather(-1, IDS[:, 1:, None])[..., 0]


def test_an_unconverted_model_with_padding():
    model, ids = model_of().eval(), IDS[:1]
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 0]])
    with warnings.catch_warnings(action="error"):
        padded = nlm.logprobs(model, ids, attention_mask=mask).logprobs
    assert_close(padded, pad(nlm.logprobs(model, ids[:, 2:6]).logprobs, (2, 1)))
    assert type(model) is transformers.LlamaForCausalLM and not model._forward_hooks


def test_left_padding_with_absolute_positions_warns_once():
    model, mask = model_of("gpt2"), (torch.arange(7) >= 3).long().expand(3, 7)
    with pytest.warns(UserWarning, match="position_ids") as caught:
        found = [nlm.logprobs(model, IDS, attention_mask=mask).logprobs for _ in range(2)]
    assert [each.filename for each in caught] == [__file__]
    assert_close(found[1][:, 3:], next_logprobs(model(IDS, attention_mask=mask).logits)[:, 3:])
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    mended = nlm.logprobs(model, IDS, attention_mask=mask, position_ids=positions).logprobs
    assert_close(mended[:, 3:], nlm.logprobs(model, IDS[:, 3:]).logprobs)


def test_packed_documents_are_scored_apart():
    model, positions = model_of(), torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
    parts = [nlm.logprobs(model, ids).logprobs for ids in IDS[:1].split([3, 1, 3], 1)]
    wanted = torch.cat([pad(part, (0, 1)) for part in parts], 1)[:, :-1]
    assert_close(nlm.logprobs(model, IDS[:1], position_ids=positions).logprobs, wanted)


@pytest.mark.parametrize(
    "kept, entries", [(4, slice(-3, None)), (99, slice(None)), (torch.tensor([1, 4]), [1, 4])]
)
def test_logits_to_keep(kept, entries):
    model = model_of()
    wanted = next_logprobs(model(IDS).logits)[:, entries]
    assert_close(nlm.logprobs(model, IDS, logits_to_keep=kept).logprobs, wanted)


def test_virtual_tokens():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(model_of(), config)
    assert_close(nlm.logprobs(model, IDS).logprobs, next_logprobs(model(IDS).logits[:, 3:]))


def test_the_auxiliary_loss_is_no_fifth_field():
    model = model_of("mixtral")
    scores = nlm.logprobs(model, IDS)
    assert len(scores) == 4 and scores.aux_loss.requires_grad
    assert_close(scores.aux_loss, model(IDS).aux_loss)
    assert nlm.logprobs(model_of(), IDS).aux_loss is None


def test_wrong_arguments():
    with pytest.raises(ValueError, match="labels has shape"):
        nlm.logprobs(model_of(), IDS, IDS[:, 1:])
    with pytest.raises(TypeError, match="must be a causal language model"):
        nlm.logprobs(model_of().model, IDS)
    with pytest.raises(ValueError, match="encoder-decoder model needs its decoder's"):
        nlm.logprobs(other_kind("t5")[0], IDS)
