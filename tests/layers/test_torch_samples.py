"""The samples with which PyTorch tests its own layers and loss, and its types of error."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import nlm
from nlm import functional
from tests.contract.checks import upstream_for

NAMES = ("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell")
INTERPRETED = 12  # of each kind of sample, evenly spread
pytestmark = pytest.mark.filterwarnings("ignore:dropout option")


@functools.cache
def module_info(name):
    from torch.testing._internal.common_modules import module_db

    return next(info for info in module_db if info.module_cls is getattr(nn, name))


@functools.cache
def loss_info():
    from torch.testing._internal.common_methods_invocations import op_db

    found = [info for info in op_db if info.name == "nn.functional.linear_cross_entropy"]
    return found[0] if found else pytest.skip("it needs torch 2.13")


def some(samples, route):
    assert len(samples) > 1
    interpreted = route.kernels and route.device == "cpu"
    return samples[:: len(samples) // INTERPRETED + 1] if interpreted else samples


def results(function, arguments, options, parameters=()):
    """The outputs, and then the gradients of everything that takes one.

    The upstream gradient is fixed. One that came from a large loss would magnify its last bit.
    """
    outputs = [t for t in tree_leaves(function(*arguments, **options)) if torch.is_tensor(t)]
    tensors = (t for t in tree_leaves([arguments, options, *parameters]) if torch.is_tensor(t))
    total = sum((output * upstream_for(output)).sum() for output in outputs if output.requires_grad)
    return outputs, torch.autograd.grad(total, [t for t in tensors if t.requires_grad])


@pytest.mark.parametrize("name", NAMES)
def test_module_samples(route, name):
    info = module_info(name)
    options = {"with_packed_sequence": True} if name in ("RNN", "GRU") else {}
    samples = info.module_inputs_func(info, route.device, torch.float32, True, True, **options)
    for sample in some(samples, route):
        made, call = sample.constructor_input, sample.forward_input
        theirs, ours = (getattr(m, name)(*made.args, **made.kwargs) for m in (nn, nlm))
        ours.load_state_dict(theirs.state_dict())
        found = [
            results(module.to(route.device), call.args, call.kwargs, list(module.parameters()))
            for module in (ours, theirs)
        ]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)  # inputs run up to 9
    assert bool(route.launched) == route.kernels


@pytest.mark.parametrize("name", NAMES)
def test_module_errors(fallback, name):
    info = module_info(name)
    samples = info.module_error_inputs_func(info, "cpu", torch.float32, False, True)
    for sample in some(samples, fallback):
        made, call = (
            sample.module_error_input.constructor_input,
            sample.module_error_input.forward_input,
        )
        with pytest.raises(sample.error_type):
            module = getattr(nlm, name)(*made.args, **made.kwargs)
            if call is not None:
                module(*call.args, **call.kwargs)


def test_loss_samples(route):
    samples = list(loss_info().sample_inputs(route.device, torch.float32, requires_grad=True))
    if route.kernels:  # the others build their logits
        samples = [s for s in samples if s.args[0].dim() == 2 and not s.args[1].is_floating_point()]
    for sample in some(samples, route):
        found = [
            results(module.linear_cross_entropy, (sample.input, *sample.args), sample.kwargs)
            for module in (functional, nn.functional)
        ]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert bool(route.launched) == route.kernels


def test_loss_errors(fallback):
    refused = 0
    for error in loss_info().error_inputs("cpu"):
        sample = error.sample_input
        if "requires batched input" not in error.error_regex:  # which nlm does not require
            with pytest.raises(error.error_type):
                functional.linear_cross_entropy(sample.input, *sample.args, **sample.kwargs)
            refused += 1
    assert refused > 1


SPOILERS = {
    "float64": lambda t: t.double(),
    "a wider last axis": lambda t: torch.cat([t, t], -1),
    "a longer first axis": lambda t: torch.cat([t, t]),
    "two more axes": lambda t: t[None, None],
}


def valid_call(name):
    """PyTorch's function, nlm's, and arguments that both take."""
    x, h = torch.randn(3, 4), torch.randn(3, 5)
    if name == "loss":
        loss_info()
        tensors = [x, torch.randn(6, 4), torch.tensor([0, 1, 5]), torch.randn(6), torch.rand(6)]

        def caller(module):
            return lambda x, w, y, b, c: module.linear_cross_entropy(
                x, w, y, linear_bias=b, weight=c
            )

        return caller(nn.functional), caller(functional), tensors
    theirs = getattr(nn, name)(4, 5)
    x, h = (x, h) if name.endswith("Cell") else (x[None], h[None])
    return theirs, nlm.convert(copy.deepcopy(theirs)), [x, (h, -h) if "LSTM" in name else h]


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("name", [*NAMES, "loss"])
def test_an_error_is_of_pytorchs_type_too(fallback, name, spoil):
    theirs, ours, arguments = valid_call(name)
    compared = 0
    for bad in tree_leaves(arguments):
        given = tree_map_only(torch.Tensor, lambda t: spoil(t) if t is bad else t, arguments)  # noqa: B023
        try:
            theirs(*given)
        except Exception as error:  # noqa: BLE001
            try:
                ours(*given)  # it takes some that PyTorch does not, such as any batch shape
            except type(error):
                compared += 1
    assert compared


def test_an_lstm_has_torchs_methods(fallback):
    theirs = nn.LSTM(4, 5, batch_first=True, proj_size=2)
    ours, x = nlm.convert(copy.deepcopy(theirs)), torch.randn(3, 6, 4)
    state, order = (torch.randn(1, 3, 2), torch.randn(1, 3, 5)), torch.tensor([2, 0, 1])
    torch.testing.assert_close(*(m.permute_hidden(state, order) for m in (ours, theirs)))
    assert ours.get_expected_cell_size(x, None) == (1, 3, 5)
    ours.check_forward_args(x, state, None)
    with pytest.raises(RuntimeError, match=r"Expected hidden\[1\] size"):
        ours.check_forward_args(x, (state[0], state[0]), None)


@pytest.mark.parametrize("name", NAMES)
def test_no_public_attribute_is_missing(name):
    theirs, ours = (getattr(module, name)(2, 3) for module in (nn, nlm))
    assert not {each for each in dir(theirs) if not each.startswith("_")} - set(dir(ours))
