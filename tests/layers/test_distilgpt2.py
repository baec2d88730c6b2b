"""The head of a trained model, whose logits lie far below zero, as random ones never do."""

import pytest
import torch

from nlm.reference import exact, plain
from tests.contract.checks import check, leaves, run
from tests.contract.ops import LOGPROBS, LOSS, TOPK, each, each_dtype

MODEL = "distilbert/distilgpt2"
TEXT = (
    "When the exam began, the students opened their books. The proctor, who had come from New York "
    "City that morning, looked at the clock and said nothing at all."
)


@pytest.fixture(scope="module")
def trained():
    """The last hidden states of TEXT, the output matrix, and each next token."""
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        hidden = model(ids).last_hidden_state[0, :-1]
    return hidden, model.get_input_embeddings().weight.detach(), ids[0, 1:]


@each({"logprobs": LOGPROBS, "loss": LOSS.given(return_stats=True), "topk": TOPK.given(k=10)})
@each_dtype("float32", "bfloat16")
def test_distilgpt2(trained, route, op, dtype):
    interpreted = route.kernels and route.device == "cpu"
    if interpreted and (dtype == torch.float32 or op.function == LOSS.function):
        pytest.skip("slow to interpret")
    hidden, weight, ids = (tensor.to(route.device) for tensor in trained)
    tensors = {"input": hidden.to(dtype), "linear_weight": weight.to(dtype)}
    assert exact.logits(**tensors).amax(1).median() < -40
    frozen = set(tensors) if interpreted and "k" in op.options else ()
    if "k" not in op.options:
        tensors["index" if op is LOGPROBS else "target"] = ids
    results = check(op, route, tensors, frozen)

    # PyTorch's bfloat16 logits are off by tenths here, so twice its error would allow too much.
    wanted = op.formula(exact)(**tensors)
    for name, truth in zip(("output", "output 1"), wanted, strict=False):
        assert (results[name] - truth).abs().max() < 1e-3


def test_a_quarter_of_the_vocabulary_is_within_pytorchs_bfloat16_error(trained, fallback):
    hidden, weight, ids = trained
    tensors = {"input": hidden.bfloat16(), "linear_weight": weight.bfloat16(), "target": ids}
    ours = run(LOSS.given(sampled_backward=0.25).formula(), leaves(tensors))
    theirs = run(LOSS.formula(plain), leaves(tensors))
    wanted = run(LOSS.formula(exact), leaves(tensors, dtype=torch.float64))
    for name in ("input", "linear_weight"):
        assert (ours[name] - wanted[name]).norm() < (theirs[name] - wanted[name]).norm()
