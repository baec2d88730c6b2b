"""Compile kernels for absent chips, and print what came out as JSON.

A program of its own, because a process either interprets kernels or compiles them.
"""

import dataclasses
import json
import re
import sys
from unittest import mock

import torch
import triton

import nlm
from nlm.bench.cases import GPU_CASES, KL, LOSS, SAMPLE, SOFTMAX, Case, eager_cases
from nlm.bench.gpu.jobs import compile_case
from nlm.kernels.head import launchers, tiling
from nlm.kernels.head.operands import Draws, Extras, Head, Pull
from nlm.kernels.recurrent import elman
from nlm.kernels.recurrent import tiling as step_tiling
from nlm.kernels.runtime.chips import TARGETS
from nlm.kernels.runtime.offline import compiling_for
from nlm.kernels.runtime.tiles import Problem, force
from tests.contract import ops
from tests.contract.checks import leaves, run

INSTRUCTIONS = (
    r"wgmma|mma\.sync|tcgen05\.mma|v_mfma|cp\.async\.bulk|cp\.async\.cg|tf32|\batom\.|\bred\."
    r"|fma\.rn\.f32"
)
H100 = TARGETS["sm_90"]
N, V = 256, 50_257


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def facts(compiled, **more):
    return [
        {
            "kernel": kernel.name,
            "shared_memory": kernel.shared_memory,
            "registers": kernel.registers,
            "spilled": kernel.spilled,
            "instructions": sorted(set(re.findall(INSTRUCTIONS, kernel.assembly))),
            **more,
        }
        for kernel in dict.fromkeys(compiled)
    ]


def capped_head(dtype, D):
    return Head(meta(N, D, dtype=dtype), meta(V, D, dtype=dtype), meta(V, dtype=dtype), 0.7, 30.0)


def softmax_kernel(dtype, D=4096):
    launchers.exponentials(capped_head(dtype, D), None, None, meta(N, V, dtype=dtype), Extras(True))


def head_kernels(dtype, gradient=False):
    """The product kernels with every option, which is when they hold most.

    The gradient's kernel has the first one's product and stores, without its reductions.
    """
    head, row, out = capped_head(dtype, 4096), meta(N), meta(N, 50_304, dtype=dtype)
    target = meta(N, dtype=torch.int64)
    launchers.exponentials(head, target, row, out, Extras(True, True, meta(V)))
    launchers.survey(head, Draws(meta(N, 3), row), meta(N, 50_304))
    if gradient:
        launchers.recomputed_gradient(head, Pull(*[row] * 6, target, row, meta(V)), out)


def step_kernels(dtype, compute):
    x, w, bias = meta(64, 1024, dtype=dtype), meta(1024, 1024, dtype=dtype), meta(1024, dtype=dtype)
    y = elman.elman_step(x, x, w, w, bias, bias, "tanh", compute)
    elman.elman_gradients(y.T, y.T, x, x, w, w, bias, "tanh")


def tiles_of(rule, chip, dtype):
    problems = [Problem("", dtype, rows, depth) for rows in (0, 64, 16) for depth in (256, 4096)]
    return list(dict.fromkeys(tile for problem in problems for tile in rule(chip, problem)))


def every_tile(arch):
    chip, found = TARGETS[arch], []

    def attempt(tile, precision, launch, *args, **options):
        torch.backends.cuda.matmul.fp32_precision = precision
        with compiling_for(chip) as compiled, force(tile):
            launch(*args, **options)
        found.extend(facts(compiled, tile=str(tile), dtype=str(args[0]), precision=precision))

    tiles = tiles_of(tiling.candidates, chip, torch.bfloat16)
    for tile in tiles:
        attempt(tile, "ieee", head_kernels, torch.bfloat16, gradient=tile == tiles[0])
    attempt(tiles[0], "ieee", softmax_kernel, torch.bfloat16, D=200)
    for tile in tiles_of(step_tiling.candidates, chip, torch.bfloat16):
        attempt(tile, "ieee", step_kernels, torch.bfloat16, torch.bfloat16)
    # TF32 changes the instructions and not the operands, so the largest tile stands for the rest.
    for rule, launch, args in (
        (tiling.candidates, head_kernels, (torch.float32,)),
        (step_tiling.candidates, step_kernels, (torch.float32, torch.float32)),
    ):
        tiles = tiles_of(rule, chip, torch.float32)
        for tile, precision in [(tiles[0], "tf32"), *((tile, "ieee") for tile in tiles)]:
            attempt(tile, precision, launch, *args)
    attempt(tiles[1], "ieee", step_kernels, torch.float32, torch.float16)  # as under autocast

    small = Case("", SOFTMAX, 16, 4096, V, bias=True, softcap=30.0)
    for changes in (
        {},
        {"op": LOSS, "every_option": True},
        {"op": SAMPLE, "backward": False, "top_k": 128, "top_p": 0.9},
        {"op": SAMPLE, "backward": False, "top_p": 0.9},
        {"op": KL, "features": 2048},
    ):
        with mock.patch.object(tiling, "launch"):  # only the kernels that take no tile are left
            compiled = compile_case(dataclasses.replace(small, **changes), chip)
        found += facts(compiled, tile="", dtype="torch.bfloat16", precision="ieee")
    return found


def benchmark_shapes():
    """Every kernel of every benchmark case on an H100, with the tile that it would really take."""
    return [
        fact
        for case in eager_cases(GPU_CASES)
        for fact in facts(compile_case(case, H100), case=case.name)
    ]


def special_values():
    """The compiler turns a size or stride of 1 into a constant, and the interpreter does not."""
    names = ("loss-keep", "loss-recompute", "loss-smooth", "kl-reverse", "softmax", "step-tanh")
    sample = ops.Op("linear_sample", ops.head_tensors, "_survey")
    every = [*map(ops.OPS.get, names), sample.given(min_p=0.1), sample.given(top_k=1, top_p=0.5)]
    with compiling_for(H100) as compiled:
        for op in every:
            for size, frozen in (((1, 1, 1), ()), ((2, 0, 3), ("input", "weight_hh", "bias_ih"))):
                tensors = {n: t.to("meta") for n, t in op.make(*size, 1.0).items()}
                with op.planning():
                    frozen = set(tensors) if op.function == sample.function else frozen
                    run(op.formula(), leaves(tensors, frozen, torch.bfloat16))
    return facts(compiled)


def rows_of_200():
    x = meta(200, 200, dtype=torch.bfloat16)
    with compiling_for(TARGETS["sm_80"]) as compiled:
        elman.elman_step(x, x, x, x, None, None, "tanh", x.dtype)
        softmax_kernel(torch.bfloat16, D=200)
    return facts(compiled)


def oversized_tile():
    with compiling_for(TARGETS["sm_86"]) as compiled, force(tiling.WIDE):
        softmax_kernel(torch.bfloat16)
    return facts(compiled)


def unsplit_tile():
    with compiling_for(H100) as compiled, force(dataclasses.replace(tiling.WIDE, warps=4, parts=1)):
        softmax_kernel(torch.bfloat16, D=64)
    return facts(compiled)


if __name__ == "__main__":
    with nlm.backend("triton"):
        kernels = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"triton": triton.__version__, "kernels": kernels}))
