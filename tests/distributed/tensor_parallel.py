"""A converted head under ColwiseParallel. torchrun starts this, and rank 0 prints what passed."""

import copy
import functools
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nlm
from nlm.functional.head import sharded
from tests.deferred.watch import no_logits, warns_once
from tests.integrations import scripts
from tests.integrations.tiny import batch, model_of

V = 51  # the shards are uneven


def flat(z, y, **options):
    return cross_entropy(z.flatten(0, 1).float(), y.flatten(), **options)


def hooked(z, y):
    z.register_hook(lambda gradient: 2 * gradient)
    return flat(z, y)


FUSED = (
    flat,
    functools.partial(flat, reduction="sum", ignore_index=3),
    lambda z, y: flat(z, y, weight=torch.arange(V) + 1.0),
    lambda z, y: flat(5 * torch.tanh(z[:, 1:] / 2), y[:, 1:], reduction="none").square().sum(),
)


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def compare(mesh, loss_of, kind=nn.Linear, **style):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(V, 8), kind(8, V, bias=kind is nn.Linear))
    ours, ids = nlm.convert(copy.deepcopy(plain), head="1"), torch.randint(V, (2, 9))
    parallelize_module(ours, mesh, {"1": ColwiseParallel(**{"use_local_output": False} | style)})

    def step(model):
        loss = loss_of(model(ids), ids.roll(1))
        return [*map(whole, (loss, *torch.autograd.grad(loss, list(model.parameters()))))]

    wanted = step(plain)
    if style:
        return assert_close(step(ours), wanted)
    with loss_parallel():
        assert_close(step(ours), wanted)


def losses_are_vocabulary_parallel(mesh):
    for loss_of, kind in (*((each, nn.Linear) for each in FUSED), (flat, scripts.Casting)):
        watched = mock.patch.object(sharded, "cross_entropy", wraps=sharded.cross_entropy)
        with no_logits(), watched as parallel_loss:
            compare(mesh, loss_of, kind)
        assert parallel_loss.call_count == 1


def other_uses_are_right_and_warn(mesh):
    with warns_once("applies"):
        compare(mesh, hooked)
    with warns_once("applies"):
        compare(mesh, flat, output_layouts=Replicate(), use_local_output=True)


def a_compiled_loss_is_fused(mesh):
    with no_logits():
        compare(mesh, torch.compile(flat, backend="aot_eager"))


def torchtitan(convert, mesh, size):
    model = convert(scripts.GPT(size.D, size.V))
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(use_local_output=False)})
    groups = [{"params": part.parameters()} for part in model.children()]
    optimizer, data = torch.optim.AdamW(groups, 3e-3), scripts.batches(size)

    def step():
        ids, targets = next(data)
        with loss_parallel():
            (loss := flat(model(ids), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return whole(loss).item()

    return step


def both_torchtitans(mesh, size):
    line = functools.partial(nlm.convert, head="lm_head", strict=True)
    return [torchtitan(each, mesh, size) for each in (lambda model: model, line)]


def a_script_in_the_manner_of_torchtitan(mesh):
    steps = both_torchtitans(mesh, scripts.Size(2, 16, 16, 200))
    wanted, found = ([step() for _ in range(20)] for step in steps)
    assert_close(found, wanted, rtol=1e-5, atol=0)
    plain, ours = scripts.peaks(both_torchtitans(mesh, scripts.Size(8, 256, 32, 32_000)))
    assert ours <= plain / 2, (ours, plain)


def compiled_under_ddp_and_fsdp(mesh):
    def fsdp(model, *units):
        for unit in (*model.model.layers, *units, model):
            fully_shard(unit, mesh=mesh)
        return model

    wrappers = (DistributedDataParallel, fsdp, lambda model: fsdp(model, model.lm_head))
    for wrap in wrappers:
        torch.compiler.reset()
        plain, ours = model_of(), nlm.convert(model_of(), graph_break=True, strict=True)
        compiled = torch.compile(wrap(ours), backend="aot_eager")
        for _ in range(2):
            with no_logits():
                (found := compiled(**batch(), use_cache=False).loss).backward()
            (wanted := plain(**batch()).loss).backward()
            assert_close(found, wanted)
            assert_close(*([whole(p.grad) for p in m.parameters()] for m in (ours, plain)))


CHECKS = (
    losses_are_vocabulary_parallel,
    other_uses_are_right_and_warn,
    a_compiled_loss_is_fused,
    a_script_in_the_manner_of_torchtitan,
    compiled_under_ddp_and_fsdp,
)

if __name__ == "__main__":
    warnings.simplefilter("error", nlm.LogitsBuiltWarning)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if sys.argv[1:] == ["figures"]:
        steps = both_torchtitans(mesh, scripts.SIZE)
        print("plain, converted: MiB", scripts.peaks(steps), "seconds", scripts.seconds(steps))
    for check in () if sys.argv[1:] else CHECKS:
        check(mesh)
        if dist.get_rank() == 0:
            print(f"passed {check.__name__}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
