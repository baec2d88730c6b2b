"""Small cases that between them launch every kernel, each checked against float64."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

import nlm
from nlm.bench.case import BY_CUBLAS, EAGER, OURS, SAMPLED, Case
from nlm.bench.measure import measure, ran
from nlm.bench.ops import OPS
from nlm.bench.ops.head import KL, LOGPROBS, LOSS, SAMPLE, SOFTMAX, TOPK
from nlm.bench.pool import attempt, run_jobs
from nlm.kernels.runtime.events import Launch, listening

_HEAD = Case("loss", LOSS, 20, 32, 136, bias=True)
_DECODE = replace(_HEAD, rows=4, backward=False)
MULTI_SM_LAYER = Case("lstm, multi-SM", "lstm", 4, 32, 136, bias=True, steps=3)
# Its vocabulary takes two of cuBLAS's GEMMs, and its budget makes backward do them again.
CUBLAS_LOSS = Case("loss, by cuBLAS", LOSS, 160, 16, 8200, "float16", memory_budget=11 * 2**20)
CASES = (
    _HEAD,
    Case("loss, wide tile", LOSS, 130, 1088, 264),
    CUBLAS_LOSS,
    replace(_HEAD, name="loss, every option", every_option=True),
    replace(_HEAD, name="loss, float32", dtype="float32"),
    replace(_HEAD, name="loss, float16", dtype="float16"),
    Case("loss, recomputed", LOSS, 128, 16, 32_768, "float16", memory_budget=11 * 2**20),
    replace(_HEAD, name="loss, sampled backward", sampled_backward=0.9),
    replace(_HEAD, name="scoring", op=LOGPROBS),
    replace(_HEAD, name="distillation", op=KL),
    replace(_HEAD, name="softmax", op=SOFTMAX),
    replace(_DECODE, name="top-k", op=TOPK, top_k=5),
    replace(_DECODE, name="sampling", op=SAMPLE),
    replace(_DECODE, name="nucleus", op=SAMPLE, top_p=0.9),
    *(Case(op, op, 4, 32, 32, bias=True) for op in ("rnn_step", "gru_step", "lstm_step")),
    *(Case(op, op, 4, 32, 32, bias=True, steps=3) for op in ("rnn", "gru", "lstm", "slstm")),
    MULTI_SM_LAYER,
    Case("gated_linear", "gated_linear", 20, 32, 32, bias=True),
    *(Case(op, op, 2, 16, 32, steps=3) for op in ("window_linear", "selective_scan")),
)


class Check(NamedTuple):
    name: str
    op: str
    kernels: list[str]
    error: float | None
    failure: str | None


def _check(backend: str, device: torch.device, case: Case) -> Check:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    everyone = OPS[case.op].contenders(case, gpu=True)
    ours = BY_CUBLAS if case == CUBLAS_LOSS and backend != "torch" else OURS
    names = (EAGER, SAMPLED if case.sampled_backward else ours)
    with nlm.backend(backend), listening() as events:
        row = measure(case, {name: everyone[name] for name in names}, device, None)[1]
    kernels = list(dict.fromkeys(event.kernel for event in events if isinstance(event, Launch)))
    failure = None if ran(row) else row.note
    if kernels and case == MULTI_SM_LAYER:
        from nlm.kernels.recurrent.time_loop import multi_sm_failures

        failure = failure or multi_sm_failures.get(torch.empty(0, device=device).device)
    return Check(case.name, case.op, kernels, row.error, failure)


def run_checks(cases: list[Case], backend: str, device: torch.device) -> Iterator[Check]:
    """With "triton" on a CPU, the kernels are interpreted. Workers compile side by side."""
    check = functools.partial(_check, backend, device)
    if backend == "torch":
        outcomes = (attempt(check, case) for case in cases)
    else:
        gpu = device.type == "cuda"
        outcomes = run_jobs(  # type: ignore[assignment]
            check, cases, deadline=math.inf, patience=120,
            workers=min(torch.get_num_threads(), 8) if gpu else 1,
            environment={} if gpu else {"TRITON_INTERPRET": "1"},
        )  # fmt: skip
    for case, done, failure in outcomes:
        yield done or Check(case.name, case.op, [], None, failure)
