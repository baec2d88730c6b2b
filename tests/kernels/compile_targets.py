"""Compile kernels for absent GPUs, and print what came out as JSON.

A program of its own, because a process either interprets kernels or compiles them.
"""

import contextlib
import dataclasses
import functools
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

import nlm
from nlm.bench.case import Case
from nlm.bench.cases import GPU_CASES
from nlm.bench.dry_run import Variant, compile_case
from nlm.bench.ops import OPS
from nlm.bench.ops.head import KL, LOSS, SAMPLE, SOFTMAX, sampled
from nlm.kernels.head import launchers, tiling
from nlm.kernels.head.operands import DLogits, Epilogue, Head, Randomness
from nlm.kernels.mixing import linear as mixing
from nlm.kernels.mixing import scan
from nlm.kernels.recurrent import strategies
from nlm.kernels.recurrent import tiling as step_tiling
from nlm.kernels.runtime.gpus import TARGETS, gpu_of
from nlm.kernels.runtime.launch import launch
from nlm.kernels.runtime.offline import compiling_for, disassemble
from nlm.kernels.runtime.tiles import Problem, force
from tests.contract import ops
from tests.contract.checks import leaves, run
from tests.kernels.hazards import hazards_in
from tests.layers import cells

INSTRUCTIONS = (
    r"wgmma|mma\.sync|tcgen05\.mma|v_mfma|cp\.async\.bulk|cp\.async\.cg|tf32|fma\.rn\.f32"
    r"|\b(?:atom|red)\.(?=[\w.]*f(?:16|32|64))|\bld[\w.]*?\.acquire"
)
H100 = TARGETS["sm_90"]
N, V = 256, 50_257
META, DTYPES = torch.device("meta"), (torch.float16, torch.bfloat16, torch.float32)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def facts(compiled, **more):
    return [
        {
            "kernel": kernel.name,
            "shared_memory": kernel.shared_memory,
            "registers": kernel.registers,
            "spilled": kernel.spilled,
            "products": kernel.products,
            "instructions": sorted(set(re.findall(INSTRUCTIONS, kernel.assembly))),
            "barriers": len(re.findall(r"\bbar(?:rier)?\.sync", kernel.assembly)),
            "hazards": hazards_in(kernel),
            **more,
        }
        for kernel in dict.fromkeys(compiled)
    ]


def capped_head(dtype, D, loss=False):
    operands = (meta(N, D, dtype=dtype), meta(V, D, dtype=dtype), meta(V, dtype=dtype))
    tiles = tiling.tiles_for(gpu_of(META), dtype, D, 30.0, loss, one_tile=False)
    return Head(*operands, 0.7, 30.0, tiles=tiles)


def softmax_kernel(dtype, D=4096):
    launchers.exponentials(
        capped_head(dtype, D), None, None, meta(N, V, dtype=dtype), Epilogue(True)
    )


def head_kernels(dtype, gradient=False):
    """The matmul kernels with every option, which is when they hold most.

    The gradient's kernel has the first one's matmul and stores, without its reductions.
    """
    head, row, out = capped_head(dtype, 4096), meta(N), meta(N, 50_304, dtype=dtype)
    target = meta(N, dtype=torch.int64)
    launchers.exponentials(head, target, row, out, Epilogue(True, True, meta(V)))
    launchers.lse_forward(head, Randomness(meta(N, 3), row), meta(N, 50_304))
    if gradient:
        launchers.dlogits_recompute(head, DLogits(*[row] * 6, target, row, meta(V)), out)
        launchers.marginals(out, row, target, V)
        launchers.gather_columns(out, row, target, meta(4096, dtype=torch.int64), meta(4096))


def cublas_kernels(dtype):
    """The two kernels of that route with every option, on one GEMM's logits."""
    row, target, out = meta(N), meta(N, dtype=torch.int64), meta(N, 1152, dtype=dtype)
    with force(tiling.AFTER_CUBLAS):
        head = capped_head(dtype, 4096, loss=True).vocab_slice(slice(0, 1105))
        launchers.target_logits(head, target[:, None])
        launchers.exponentials(head, target, row, out, Epilogue(True, True, meta(V)))
        launchers.dlogits_recompute(head, DLogits(*[row] * 6, target, row, meta(V)), out)


def loss_kernels(dtype, changes):
    case, op = Case("", LOSS, N, 768, 1105, "float16", bias=True, **changes), OPS[LOSS]
    op.entrant(sampled if case.sampled_backward else op.ours)(case, op.tensors(case, META))()


def train(module, x, *args, **options):
    """Forward and backward, with every gradient wanted."""
    result = module(x.requires_grad_(), *args, **options)
    (result[0] if isinstance(result, tuple) else result).sum().backward()


def step_kernel(dtype, kind=nlm.RNNCell, H=1024):
    with torch.no_grad():
        kind(H, H, device="meta", dtype=dtype)(meta(64, H, dtype=dtype))


def step_backward(dtype):
    train(nlm.LSTMCell(1024, 1024, device="meta", dtype=dtype), meta(64, 1024, dtype=dtype))


def autocast_step(dtype):
    with mock.patch("nlm.functional.checks.autocast_dtype", lambda _: torch.float16):
        step_kernel(dtype, nlm.LSTMCell)


def time_loop_kernels(dtype, tile, H, heavy):
    options = dict(layer_norm=True, zoneout=0.1, proj_size=H // 2) if heavy else {}
    lstm = nlm.LSTM(H, H, bidirectional=heavy, device="meta", dtype=dtype, **options)
    marks = (meta(20, dtype=torch.int64), meta(3, 20, dtype=torch.bool)) if heavy else ()
    with mock.patch.object(strategies, "tiles_for", lambda *_: [tile]):
        train(lstm, meta(3, 20, H, dtype=dtype), None, *marks)


def tiles_of(rule, gpu, dtype, kernel=""):
    problems = [
        Problem(kernel, dtype, rows, depth) for rows in (0, 64, 16) for depth in (256, 4096)
    ]
    return list(dict.fromkeys(tile for problem in problems for tile in rule(gpu, problem)))


def head_jobs(gpu):
    """A job is a tile, a precision, a function and its arguments, of which the dtype is first."""
    for dtype in (torch.float16,) if gpu.has_fast_dot else DTYPES:
        yield None, "ieee", cublas_kernels, dtype
    if not gpu.has_fast_dot:
        for changes in ({}, {"every_option": True}, {"sampled_backward": 0.5}):
            yield None, "ieee", loss_kernels, torch.float16, changes
        return
    tiles = tiles_of(tiling.candidates, gpu, torch.bfloat16)
    for tile in tiles:
        yield tile, "ieee", head_kernels, torch.bfloat16, tile == tiles[0]
    yield tiles[0], "ieee", softmax_kernel, torch.bfloat16, 200
    # TF32 changes the instructions and not the operands, so one tile stands for the rest.
    tiles = tiles_of(tiling.candidates, gpu, torch.float32)
    for tile, precision in [(tiles[0], "tf32"), *((tile, "ieee") for tile in tiles)]:
        yield tile, precision, head_kernels, torch.float32
    for changes in (
        {},
        {"op": LOSS, "features": 1024},  # narrow enough to be fused on every GPU
        {"op": LOSS, "features": 1024, "every_option": True},
        {"op": SAMPLE, "backward": False, "top_k": 128, "top_p": 0.9},
        {"op": SAMPLE, "backward": False, "top_p": 0.9},
        {"op": KL, "features": 2048},
    ):
        yield None, "ieee", untiled_kernels, torch.bfloat16, changes


def untiled_kernels(dtype, changes):
    case = dataclasses.replace(Case("", SOFTMAX, 16, 4096, V, bias=True, softcap=30.0), **changes)
    op = OPS[case.op]
    with mock.patch.object(tiling, "launch"):
        op.entrant(op.ours)(case, op.tensors(case, torch.device("meta")))()


def recurrent_jobs(gpu):
    for dtype, precision in ((torch.bfloat16, "ieee"), (torch.float32, "tf32")):
        for kernel, kind in ((step_tiling.ELMAN, nlm.RNNCell), ("lstm", nlm.LSTMCell)):
            for tile in tiles_of(step_tiling.candidates, gpu, dtype, kernel):
                yield tile, precision, step_kernel, dtype, kind
    yield None, "ieee", autocast_step, torch.float32
    yield None, "ieee", step_backward, torch.float32
    for H, dtype, precision in (
        (64, torch.bfloat16, "ieee"),
        (512, torch.bfloat16, "ieee"),
        (200, torch.float32, "tf32"),
    ):
        shape = strategies.Shape("lstm", dtype, precision, 20, H, H, 1, False, False)
        seen = set()
        for tile in strategies.candidates(gpu, shape):
            strategy = strategies.strategy_of(tile)
            if H > 64 or strategy == strategies.SINGLE_SM:
                # The rule only estimates what options need, and may move on to a later tile.
                heavy = dtype == torch.bfloat16 and strategy not in seen
                yield None, precision, time_loop_kernels, dtype, tile, H, heavy
            seen.add(strategy)


def mixing_kernels(dtype, name, size, changes):
    op = ops.MIXING[name].given(**changes)
    shapes = op.tensors(SimpleNamespace(device="meta"), size=size)
    if name == "window":
        shapes["linear_weight"], shapes["bias"] = meta(512, 3 * size[1]), meta(512)
    run(op.formula(), leaves(shapes, dtype=dtype))


def mixing_jobs(gpu):
    for dtype, precision in ((torch.bfloat16, "ieee"), (torch.float32, "tf32")):
        for tile in tiles_of(mixing.candidates, gpu, dtype):
            for name in ("gated", "window"):
                yield (
                    tile,
                    precision,
                    mixing_kernels,
                    dtype,
                    name,
                    (4, 256, 256),
                    {"activation": "geglu"},
                )
    for tile in scan.candidates(gpu, Problem("scan", torch.bfloat16, 0, 16)):
        yield tile, "ieee", mixing_kernels, torch.bfloat16, "scan", (2, 16, 64), {}


def every_tile(arch, part, turn, turns):
    """Of each `turns` jobs in a row, the one whose `turn` it is."""
    gpu, found = TARGETS[arch], []
    jobs = list({"head": head_jobs, "recurrent": recurrent_jobs, "mixing": mixing_jobs}[part](gpu))
    for tile, precision, job, dtype, *args in jobs[int(turn) % int(turns) :: int(turns)]:
        torch.backends.cuda.matmul.fp32_precision = precision
        torch.backends.cudnn.rnn.fp32_precision = precision
        with compiling_for(gpu) as compiled, force(tile) if tile else contextlib.nullcontext():
            job(dtype, *args)
        more = dict(tile=str(tile or args), dtype=str(dtype), precision=precision)
        found += facts(compiled, cublas=job in (cublas_kernels, loss_kernels), **more)
    return found


def benchmark_shapes(*names):
    """Every kernel of these cases on an H100, with the tile that it would really take."""
    return [
        fact
        for case in GPU_CASES
        if case.name in names
        for fact in facts(compile_case(Variant(case), H100)[1], case=case.name)
    ]


def special_values():
    """The compiler turns a size or stride of 1 into a constant, and the interpreter does not."""
    names = ("loss-keep", "loss-recompute", "loss-smooth", "kl-reverse", "softmax", "step-lstm")
    layers = [ops.LSTM, dataclasses.replace(ops.GRU, T=1).under(strategies.PER_STEP)]
    sample = ops.Op("linear_sample", ops.head_tensors, "nlm_lse_partials")
    samples = [sample.given(min_p=0.1), sample.given(top_k=1, top_p=0.5)]
    others = [ops.LOSS.given(sampled_backward=0.5), ops.CUBLAS_LOSS, *ops.MIXING.values()]
    with compiling_for(H100) as compiled:
        for op in (*map(ops.OPS.get, names), *samples, *layers, *others):
            for size, frozen in (((1, 1, 1), ()), ((2, 0, 3), ("input", "weight_hh", "bias_ih"))):
                tensors = op.tensors(SimpleNamespace(device="meta"), size=size)
                with op.planning():
                    frozen = set(tensors) if op.function == sample.function else frozen
                    run(op.formula(), leaves(tensors, frozen, torch.bfloat16))
    return facts(compiled)


def multi_sm_layer():
    with compiling_for(H100) as compiled:
        lstm = nlm.LSTM(768, 768, device="meta", dtype=torch.float16)
        train(lstm, meta(1024, 16, 768, dtype=torch.float16))
    return facts(compiled)


def trained_layer(kind, H, gpu=H100, T=8, dtype=torch.bfloat16, **options):
    """`kind` is a class, or the name of a traced cell."""
    kind = functools.partial(nlm.Recurrent, cells.cell(kind)) if isinstance(kind, str) else kind
    with compiling_for(gpu) as compiled:
        train(kind(H, H, device="meta", dtype=dtype, **options), meta(T, 16, H, dtype=dtype))
    return compiled


def traced_cell(name, heads):
    return [
        fact for H in (128, 512) for fact in facts(trained_layer(name, H, heads=int(heads)), H=H)
    ]


def traced_and_written_lstm():
    def sass(kernel):
        return len(re.findall(r"/\*[0-9a-f]{4,5}\*/", disassemble(kernel)))

    return [
        facts([kernel], H=H, traced=kind == "lstm", sass=sass(kernel))[0]
        for H in (128, 512)
        for kind in ("lstm", nlm.LSTM)
        for kernel in trained_layer(kind, H)
    ]


def many_gates(z, state):
    return sum(gate.tanh() for gate in z)


def traced_steps(arch):
    """The widest row that a step takes whole, more gates than any built-in cell, and heads."""
    nine = functools.partial(nlm.Recurrent, nlm.Cell(many_gates, gates=9))
    layers = (("dreamer", 256, 1), (nine, 256, 1), ("from-ones", 24, 1), ("slstm", 256, 4))
    return [
        fact
        for kind, H, heads in layers
        for fact in facts(trained_layer(kind, H, TARGETS[arch], 1, torch.float32, heads=heads))
    ]


def every_rule():
    """The interpreter runs much that the compiler refuses."""
    from tests.layers.test_cell_rules import FAMILIES, by_pairs

    with compiling_for(H100) as compiled:
        for functions in FAMILIES.values():
            count = 1 + 2 * len(functions)
            layer = nlm.Recurrent(nlm.Cell(by_pairs(functions), 1, count), 1, 13, device="meta")
            train(layer, meta(1, 2, 1), [meta(1, 2, 13).requires_grad_() for _ in range(count)])
    return facts(compiled)


def rows_of_200():
    with compiling_for(TARGETS["sm_80"]) as compiled:
        step_kernel(torch.bfloat16, H=200)
        softmax_kernel(torch.bfloat16, D=200)
    return facts(compiled)


def casts_before_a_matmul(widths=(64, 512, 768, 1024), others=True):
    """Under autocast an operand is cast in registers, and wgmma then takes it from there."""
    autocast = mock.patch("nlm.functional.checks.autocast_dtype", lambda _: torch.bfloat16)
    with compiling_for(H100) as compiled, autocast, torch.no_grad():
        for D in widths:
            nlm.WindowLinear(4, D, 512, device="meta")(meta(N, 4, dtype=torch.int64), meta(V, D))
        for layer in (nlm.GatedLinear, nlm.RNNCell, nlm.GRUCell, nlm.LSTMCell) if others else ():
            layer(512, 512, device="meta")(meta(N, 512))
    return facts(compiled)


def pipelined_cast():
    with mock.patch.object(mixing, "options_for", lambda gpu, tile, casts: tile.options(gpu)):
        return casts_before_a_matmul([512], others=False)


def gates_that_share_a_result():
    """Backward adds up a matmul for each gate. A LiGRU has two."""
    shape = strategies.Shape("gru", torch.bfloat16, "ieee", 64, 256, 256, 1, False, False)
    [wide] = [
        tile for tile in strategies.candidates(TARGETS["sm_100"], shape) if tile.block_m == 64
    ]
    with (
        compiling_for(TARGETS["sm_100"]) as compiled,
        mock.patch.object(strategies, "tiles_for", lambda *_: [wide]),
    ):
        for kind in (functools.partial(nlm.Recurrent, cells.cell("ligru")), nlm.GRU, nlm.LSTM):
            layer = kind(256, 256, device="meta", dtype=torch.bfloat16)
            train(layer, meta(2, 64, 256, dtype=torch.bfloat16))
    return facts(compiled)


@triton.jit
def _two_dots(a, b, out):
    i, j = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, 256, 64):
        for half in tl.static_range(2):
            k = half * 256 + start + i
            left = tl.load(a + i[:, None] * 512 + k[None, :])
            total = tl.dot(left, tl.load(b + j[None, :] * 512 + k[:, None]), total)
    tl.store(out + i[:, None] * 32 + j[None, :], total)


def chained_dots():
    a, b = (meta(rows, 512, dtype=torch.bfloat16) for rows in (64, 32))
    with compiling_for(TARGETS["sm_100"]) as compiled:
        launch(_two_dots, (1,), a.device, a, b, meta(64, 32), num_stages=3)
    return facts(compiled)


def oversized_tile():
    with compiling_for(TARGETS["sm_86"]) as compiled, force(tiling.WIDE):
        softmax_kernel(torch.bfloat16)
    return facts(compiled)


def unsplit_tile():
    with (
        compiling_for(H100) as compiled,
        force(dataclasses.replace(tiling.WIDE, num_warps=4, epilogue_subtiles=1)),
    ):
        softmax_kernel(torch.bfloat16, D=64)
    return facts(compiled)


if __name__ == "__main__":
    with nlm.backend("triton"):
        kernels = globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"triton": triton.__version__, "kernels": kernels}))
