"""The program that torchrun starts to check DeepSpeed."""

import functools
import warnings

import deepspeed
import torch
import torch.distributed as dist

import nlm
from tests.distributed.data import follows_one_process


def engine_for(model, stage):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine, loss):
    engine.backward(loss)
    engine.step()


if __name__ == "__main__":
    warnings.simplefilter("error", nlm.LogitsBuiltWarning)
    dist.init_process_group("gloo")
    compatible = deepspeed.ops.__compatible_ops__
    compatible.update(dict.fromkeys(compatible, False))  # so that it compiles no extension
    for stage in (2, 3):
        follows_one_process(functools.partial(engine_for, stage=stage), step)
        if dist.get_rank() == 0:
            print(f"passed ZeRO-{stage}", flush=True)
    dist.destroy_process_group()
