"""What each rank checks of DDP and FSDP. Rank 0 holds no counted token, and the others differ."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nlm
from nlm.models.architecture import Architecture
from nlm.models.language import LanguageModel
from tests.deferred.watch import no_logits
from tests.integrations.tiny import batch, model_of

UNITS = {
    "root": lambda model: [],
    "own": lambda model: [model.lm_head],
    "grouped": lambda model: [[model.model.norm, model.lm_head]],
}


def shares():
    whole = batch(dist.get_world_size())
    whole["labels"][0] = whole["labels"][1, :3] = -100
    own = {name: ids[dist.get_rank(), None] for name, ids in whole.items()}
    count = (own["labels"][:, 1:] != -100).sum()
    dist.all_reduce(count)
    return whole, own, count / dist.get_world_size()


def assert_same_gradients(ours, plain, **tolerance):
    found = [
        p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in ours.parameters()
    ]
    assert_close(found, [parameter.grad for parameter in plain.parameters()], **tolerance)


def two_steps(wrapped, plain):
    """The model's loss, and then the same from its scores."""
    whole, own, count = shares()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (wrapped, plain)]
    for scoring in (False, True):
        with no_logits():
            if scoring:
                loss = -nlm.logprobs(wrapped, **own).logprobs.sum() / count
            else:
                loss = wrapped(**own, num_items_in_batch=count).loss
            loss.backward()
        (wanted := plain(**whole).loss).backward()
        dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        assert_close(loss, wanted)
        assert_same_gradients(wrapped, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp(mesh, kernels):
    for unused in (False, True):
        ours = nlm.convert(model_of("qwen2"), strict=True)
        two_steps(DistributedDataParallel(ours, find_unused_parameters=unused), model_of("qwen2"))


def sharded(mesh, units, **options):
    model = nlm.convert(model_of("phi" if units == "own" else "cohere", tie_word_embeddings=False))
    plain = model_of(model.config.model_type, tie_word_embeddings=False)
    for unit in (*model.model.layers, *UNITS[units](model), model):
        fully_shard(unit, mesh=mesh, **options)
    return model, plain


def fsdp(mesh, kernels):
    for units in UNITS:
        two_steps(*sharded(mesh, units))
        two_steps(*sharded(mesh, units, reshard_after_forward=True))


def fsdp_logits(mesh, kernels):
    with warnings.catch_warnings(action="ignore", category=nlm.LogitsBuiltWarning):
        reads_logits(mesh)


def reads_logits(mesh):
    inputs = batch()
    for units in UNITS:
        ours, plain = sharded(mesh, units, reshard_after_forward=True)
        with torch.no_grad():
            assert_close(ours(**inputs).logits, plain(**inputs).logits)
        ours, plain = sharded(mesh, units)
        for model in (ours, plain):
            output = model(**inputs)
            (output.loss + output.logits.square().mean()).backward()
        assert_same_gradients(ours, plain)
    ours, _ = sharded(mesh, "root")
    (output := ours(**inputs)).loss.backward()
    with pytest.raises(RuntimeError, match="the head's weight is sharded"):
        output.logits.sum()


def fsdp_copies_only_a_weight_that_it_frees(mesh, kernels):
    for units in UNITS:
        model, _ = sharded(mesh, units)
        output = model(**batch())
        copied = 1 not in output.logits.held.content.calls[0].checksums
        assert copied == (units != "root")
        output.loss.backward()


def own_loss(model, inputs):
    logits = model(input_ids=inputs["input_ids"]).logits[:, :-1]
    return cross_entropy(logits.transpose(1, 2), inputs["input_ids"][:, 1:])


LOSSES = {
    "labels": lambda model, inputs: model(**inputs | {"labels": inputs["input_ids"]}).loss,
    "scores": lambda model, inputs: -nlm.logprobs(model, inputs["input_ids"]).logprobs.mean(),
    "own": own_loss,
}


def follows_one_process(wrap, step=None):
    """For two steps of each loss, so that the second shows the first's gradients."""
    whole, own, _ = shares()
    for name, loss_of in LOSSES.items():
        plain = model_of("phi")
        ours = wrap(nlm.convert(model_of("phi"), head="lm_head" if name == "own" else None))
        optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (plain, ours)]
        for _ in range(2):
            with no_logits():
                loss = loss_of(ours, own)
                step(ours, loss) if step else loss.backward()
            (wanted := own_loss(plain, whole)).backward()
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
            assert_close(loss, wanted, rtol=1e-5, atol=0)
            for optimizer in optimizers[: 1 if step else 2]:
                optimizer.step()
                optimizer.zero_grad()


def every_wrapper(mesh, kernels):
    def fsdp1(model, own_unit, use_orig_params):
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        if own_unit:
            model.lm_head = FullyShardedDataParallel(model.lm_head, **options)
        return FullyShardedDataParallel(model, **options)

    follows_one_process(lambda model: DistributedDataParallel(model, find_unused_parameters=True))
    follows_one_process(lambda model: fully_shard(model, mesh=mesh, reshard_after_forward=True))
    for choices in [(False, True)] if kernels else itertools.product([False, True], repeat=2):
        follows_one_process(lambda model, choices=choices: fsdp1(model, *choices))


def fsdp_mixed_precision(mesh, kernels):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ours, plain = sharded(mesh, "own", mp_policy=policy)
    for model in (ours, plain):
        (loss := model(**batch()).loss).backward()
        assert loss.dtype == torch.float32
    assert_same_gradients(ours, plain, rtol=0.05, atol=0.05)


def fsdp_on_our_layers(mesh, kernels):
    torch.manual_seed(0)
    plain = LanguageModel(Architecture("lstm", hidden=8, dropout=0.0, tied=False), 97)
    ours, (whole, own, count) = copy.deepcopy(plain), shares()
    for unit in (ours.composition.layers, ours.head, ours):
        fully_shard(unit, mesh=mesh)
    mine = (own["labels"][:, 1:] != -100).sum()
    (ours(own["input_ids"][:, :-1], own["labels"][:, 1:], [])[0] * (mine / count)).backward()
    plain(whole["input_ids"][:, :-1], whole["labels"][:, 1:], [])[0].backward()
    assert_same_gradients(ours, plain)


CHECKS = [ddp, fsdp, fsdp_logits, fsdp_mixed_precision, fsdp_on_our_layers]
CHECKS += [fsdp_copies_only_a_weight_that_it_frees, every_wrapper]
