"""`graph_break=True`: the body is compiled, and the loss is fused."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nlm
from tests.deferred.watch import no_logits, not_built, warns_once
from tests.integrations import scripts
from tests.integrations.scripts import THE_LINE, NanoChat, NanoGPT, Size
from tests.integrations.tiny import V, batch, gradients, model_of, other_kind

pytestmark = pytest.mark.filterwarnings("error::nlm.LogitsBuiltWarning")
SMALL, LARGE = Size(4, 80, 16, 200), Size(8, 256, 16, 32_003)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Graphs(list):
    """A backend that keeps the code of each graph."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self, graph, inputs):
        self.append(graph.print_readable(print_output=False))
        return graph.forward

    def have_the_body(self):
        return any("scaled_dot_product_attention" in code or "softmax(" in code for code in self)


def step(model, length=7):
    ids = batch(3, length)["input_ids"]
    output = model(ids, ids.roll(1))
    return gradients(model, output[1] if isinstance(output, tuple) else output)


def assert_same(found, wanted):
    """A compiled module's parameters have other names."""
    assert_close(
        *((loss, [*each.values()]) for loss, each in (found, wanted)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("make", [NanoGPT, functools.partial(NanoChat, dtype=torch.float32)])
def test_a_model_compiles_a_bounded_number_of_times(make, dynamic):
    plain, graphs = make(16, V), Graphs()
    ours = torch.compile(THE_LINE(make(16, V)), backend=graphs, dynamic=dynamic)
    for length in range(5, 17):
        stance = torch.compiler.set_stance("default" if length < 7 else "fail_on_recompile")
        with stance, no_logits():
            assert_same(step(ours, length), step(plain, length))
    assert graphs.have_the_body()


@pytest.mark.parametrize("graph_break", [False, True])
def test_without_a_break_the_step_is_plain_and_the_warning_names_the_remedy(graph_break):
    model = nlm.convert(NanoGPT(16, V), head="lm_head", graph_break=graph_break)
    ours = torch.compile(model, backend=(graphs := Graphs()), fullgraph=graph_break)
    with warns_once("graph_break=True, and compile it without fullgraph=True"):
        assert_same(step(ours), step(NanoGPT(16, V)))
    assert len(graphs) == 1


def test_a_hugging_face_model_under_fullgraph_is_as_without_the_option():
    model = nlm.convert(model_of(), graph_break=True, strict=True)
    output = torch.compile(model, backend="eager", fullgraph=True)(**batch(), use_cache=False)
    assert output.logits is None
    assert_close(output.loss, model_of()(**batch()).loss)


def test_a_loss_that_is_built_says_to_drop_the_option():
    model = nlm.convert(scripts.GPT(16, V), head="lm_head", graph_break=True)
    with warns_once("applies sort.*drop graph_break=True"):
        torch.compile(lambda ids: model(ids).sort(), backend="eager")(batch()["input_ids"])
    assert nlm.convert(model).lm_head._nlm.graph_break
    assert not nlm.convert(model, graph_break=False).lm_head._nlm.graph_break


def test_a_checkpoint_around_the_head_and_its_loss():
    def checkpointed(model):
        return lambda *ids: checkpoint(model, *ids, use_reentrant=False)[1]

    ids, model = batch()["input_ids"], THE_LINE(NanoGPT(16, V))
    with no_logits():
        loss = torch.compile(checkpointed(model), backend="aot_eager")(ids, ids.roll(1))
        assert_same(gradients(model, loss), step(NanoGPT(16, V)))


def test_checkpointed_layers_stay_compiled():
    model, graphs = THE_LINE(NanoGPT(16, V)), Graphs()
    [block] = model.blocks
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    with no_logits():
        assert_same(step(torch.compile(model, backend=graphs)), step(NanoGPT(16, V)))
    assert graphs.have_the_body()


def hugging_face(kind):
    from tests.integrations.test_heads import adapted  # the other releases' slices have no PEFT

    if kind == "bert":
        return other_kind(kind)
    model = adapted(model_of()) if kind == "lora" else model_of("gemma2")
    if kind == "checkpointing":
        model.gradient_checkpointing_enable()
    return model, batch(6) | {"use_cache": False}


SLOW_KINDS = [pytest.param(k, marks=pytest.mark.slow) for k in ("bert", "lora", "checkpointing")]


@pytest.mark.parametrize("kind", ["gemma2", *SLOW_KINDS])
def test_hugging_face_models_are_fused_and_keep_their_logits(kind):
    def step(model):
        output = model(**inputs)
        return gradients(model, output.loss + 0.01 * output.logits.logsumexp(-1).square().mean())

    (plain, inputs), graphs = hugging_face(kind), Graphs()
    ours = nlm.convert(copy.deepcopy(plain), graph_break=True, strict=True)
    ours = torch.compile(ours, backend=graphs)
    for stance in ("default", "fail_on_recompile"):
        with not_built(), torch.compiler.set_stance(stance):
            assert_same(step(ours), step(plain))
    if kind != "checkpointing":  # with which transformers' own layers may break the graph
        assert graphs.have_the_body()


@pytest.mark.slow
def test_trainers_torch_compile(tmp_path):
    from tests.integrations.test_trainer import losses_of, trainer_for

    model = nlm.convert(model_of(), graph_break=True, strict=True)
    ours = trainer_for(model, tmp_path, torch_compile=True, torch_compile_backend="aot_eager")
    with no_logits():
        found = losses_of(ours)
    assert_close(found, losses_of(trainer_for(model_of(), tmp_path)), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, rtol", [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize("name", scripts.COMPILED)
def test_a_script_has_its_plain_losses_for_20_steps(name, dtype, rtol):
    steps = scripts.both(name, SMALL, dtype, "aot_eager")
    wanted, found = ([step() for _ in range(20)] for step in steps)
    assert_close(found, wanted, rtol=rtol, atol=0)
    assert found[-1] < 0.9 * found[0]


@pytest.mark.slow
@pytest.mark.parametrize("name, share", [("nanogpt", 0.25), ("nanochat", 0.5), ("litgpt", 1)])
def test_a_scripts_peak_memory_under_inductor(name, share):
    plain, ours = scripts.peaks(scripts.both(name, LARGE, torch.float32, "inductor"))
    assert ours < share * plain


@pytest.mark.slow
def test_lora_on_the_head_under_trainer():
    wanted, found = (run() for run in scripts.both_loras(SMALL, 20))
    assert len(found) == 20
    assert_close(found, wanted, rtol=1e-5, atol=0)
    plain, ours = scripts.peaks(scripts.both_loras(LARGE, 1))
    assert ours <= plain / 2
