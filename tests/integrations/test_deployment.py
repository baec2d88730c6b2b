"""The ways out of nlm: `nlm.revert`, and exports that hold only PyTorch's ops."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close

import nlm
from tests.integrations.test_convert import MODULES
from tests.integrations.tiny import batch, model_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
HAS_JIT = hasattr(torch.jit, "trace")
needs_jit = pytest.mark.skipif(not HAS_JIT, reason="torch 2.16 has no jit.trace or jit.script")


@pytest.fixture(autouse=True)
def usual_precision(monkeypatch):
    """The exporter refuses the setting that the other tests have."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn, self.out = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 7)
        if options:
            self.rnn = nlm.LSTM(4, 5, batch_first=True, **options)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


def converted():
    return nlm.convert(Model().eval(), head="out", strict=True)


X, LONGER = torch.randn(3, 6, 4), torch.randn(3, 9, 4)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("direct", [False, True], ids=["converted", "built"])
def test_a_reverted_layer_is_torchs_own(name, direct):
    plain = MODULES[name]()
    ours = getattr(nlm, name)(4, 6) if direct else nlm.convert(copy.deepcopy(plain))
    wanted, parameters = ours(X[0]), list(ours.parameters())
    assert nlm.revert(ours) is ours and type(ours) is type(plain)
    assert vars(ours).keys() == vars(plain).keys() and b"nlm." not in pickle.dumps(ours)
    assert list(map(id, ours.parameters())) == list(map(id, parameters))
    assert_close(ours(X[0]), wanted)


def test_every_job_works_after_reverting():
    model, calls = converted(), []
    model.again = model.rnn
    with model.rnn.register_forward_hook(lambda *_: calls.append(1)):
        wanted = model(X) + 0
        assert_close(nlm.revert(model)(X), wanted)
    assert calls == [1, 1] and model.again is model.rnn and type(model.out) is nn.Linear
    for tool in (torch.fx.symbolic_trace, *([torch.jit.script] if HAS_JIT else [])):
        assert_close(tool(model)(X), wanted)
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert "quantized" in type(quantised.rnn).__module__
    assert_close(quantised(X), wanted, rtol=0, atol=0.05)


def test_opacus_works_after_reverting():
    opacus = pytest.importorskip("opacus")
    model = opacus.validators.ModuleValidator.fix(nlm.revert(converted()).train())
    opacus.GradSampleModule(model)(X).sum().backward()
    assert all(len(each.grad_sample) == 3 for each in model.parameters())


def test_a_reverted_hugging_face_model_is_unpickled_without_nlm():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("nlm")
            return super().find_class(module, name)

    model = nlm.convert(model_of("qwen2"), head="lm_head")
    model.loss_function, held = model.loss_function, model.forward
    with pytest.raises(AssertionError):
        Unpickler(io.BytesIO(pickle.dumps(model))).load()
    wanted = model(**batch()).loss
    loaded = Unpickler(io.BytesIO(pickle.dumps(nlm.revert(model)))).load()
    assert type(loaded) is type(model_of("qwen2"))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for output in (loaded(**batch()), held(**batch())):
        assert type(output.logits) is torch.Tensor
        assert_close(output.loss, wanted)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: nlm.LSTM(4, 5, layer_norm=True, zoneout=(0, 0.1)), "no layer_norm or zoneout"),
        (lambda: nlm.GRU(4, 5, weight_dropout=0.1), "no weight_dropout"),
        (lambda: nlm.RNNCell(4, 5, nonlinearity="sigmoid"), "no sigmoid"),
        (lambda: nlm.LinearSoftmax(4, 5), "no such layer"),
        (lambda: parametrizations.weight_norm(nlm.GRU(4, 5), "weight_hh_l0"), "a subclass"),
    ],
)
def test_what_has_no_equal_is_refused_and_nothing_changes(make, cause):
    model = nn.Sequential(nlm.GRU(4, 4), make())
    with pytest.raises(ValueError, match=f"cannot revert 1 .*{cause}"):
        nlm.revert(model)
    assert type(model[0]) is nlm.GRU


PLAIN = {name: (lambda make=make: nlm.convert(make()), X[0]) for name, make in MODULES.items()}
PLAIN |= {
    "LinearSoftmax": (lambda: nlm.LinearSoftmax(4, 9, softcap=2.0), X),
    "GatedLinear": (lambda: nlm.GatedLinear(4, 9), X),
    "DeferredLinear": (lambda: nlm.DeferredLinear(4, 9), X),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", PLAIN)
def test_exports_of_a_plain_layer_hold_no_op_of_nlms(name, kernels):
    make, x = PLAIN[name]
    layer, x = make().eval().to(kernels.device), x.to(kernels.device)
    programs = [torch.export.export(layer, (x,), strict=strict) for strict in (False, True)]
    traces = [torch.jit.trace(layer, x, check_trace=False)] if HAS_JIT else []
    assert not kernels.launched and not any("ops.nlm" in p.graph_module.code for p in programs)
    for exported in (*traces, *(program.module() for program in programs)):
        assert_close(exported(x), layer(x), rtol=1e-3, atol=1e-3, allow_subclasses=True)


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trace_takes_another_length(dtype):
    model = converted().to(dtype)
    traced = torch.jit.trace(model, X.to(dtype))
    assert_close(traced(LONGER.to(dtype)), model(LONGER.to(dtype)) + 0, rtol=0, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"layer_norm": True}], ids=str)
def test_an_exported_program_takes_another_length(options):
    model = nlm.convert(Model(**options).eval())
    program = torch.export.export(model, (X,), dynamic_shapes=[{1: torch.export.Dim("T", min=2)}])
    assert "ops.nlm" in program.graph_module.code  # PyTorch's op would fix the length
    assert_close(program.module()(LONGER), model(LONGER))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_lstm_in_onnxruntime(tmp_path, dynamo):
    """At another length, but for the exporter that fixes it for torch.nn's LSTM too."""
    onnxruntime, model, path = pytest.importorskip("onnxruntime"), converted(), tmp_path / "m.onnx"
    x, free = (X, {}) if dynamo else (LONGER, {"dynamic_axes": {"x": {1: "T"}}})
    torch.onnx.export(model, (X,), path, input_names=["x"], dynamo=dynamo, verbose=False, **free)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [found] = session.run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), model(x) + 0)


def test_tools_that_cannot_work_name_the_way_out():
    for job in (
        *([torch.jit.script] if HAS_JIT else []),
        torch.fx.symbolic_trace,
        lambda model: call_for_per_sample_grads(model.rnn, batch_size=3)(X),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"nlm\.revert"):
            job(converted())


@needs_jit
def test_a_trace_of_nlms_own_options_warns_that_it_has_one_length():
    with pytest.warns(torch.jit.TracerWarning, match="only this sequence length"):
        torch.jit.trace(Model(layer_norm=True), X)


def test_onnx_names_the_op_that_it_lacks():
    pytest.importorskip("onnxscript")
    with pytest.raises(RuntimeError, match=r"ONNX has no op for nlm\.recurrent_layer"):
        torch.onnx.export(Model(layer_norm=True).eval(), (X,), verbose=False)
