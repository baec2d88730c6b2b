"""A sample of examples/sweep_transformers.py: one class for each way of taking a loss."""

import runpy

import pytest
import transformers

from tests.distributed.launch import ROOT

SAMPLE = {
    "trocr": "TrOCRForCausalLM",  # it does not shift its labels
    "pegasus": "PegasusForCausalLM",
    "openai-gpt": "OpenAIGPTLMHeadModel",
    "prophetnet": "ProphetNetForConditionalGeneration",  # nll_loss, over several streams
    "modernbert": "ModernBertForMaskedLM",
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_converting_and_scoring_follow_the_models_own_loss(model_type):
    sweep = runpy.run_path(str(ROOT / "examples/sweep_transformers.py"))
    found = sweep["verdicts"](model_type, getattr(transformers, SAMPLE[model_type]))
    assert found == {"convert": ("fused", ""), "logprobs": ("fused", "")}
