"""Decide once for each signature: from its third call on, a function on a GPU replays a tape."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nlm import torch_private
from nlm.functional import backends
from nlm.kernels.runtime import tape
from nlm.kernels.runtime.events import listeners

F = TypeVar("F", bound=Callable)

DEVICES = set() if os.environ.get("NLM_REPLAY") == "0" else {"cuda"}
RECORDED_CALL = 2  # the first compiles and checks, and its signature may never come again
PLAIN = (Tensor, torch.nn.Parameter)
SCALARS = {type(None), bool, int, float, str, torch.dtype}


def _describe(values: Any, signature: list, tensors: list[Tensor]) -> bool:
    """Add what decides a call to `signature`. False if a value is of a kind that cannot be."""
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            tensors.append(value)
            alignment = value.data_ptr() % 16
            signature += (value.shape, value.stride(), value.dtype, value.device, alignment)
        elif kind in SCALARS:
            signature += (kind, value)  # since 1, 1.0 and True are equal
        elif isinstance(value, list | tuple):
            signature += (kind, len(value))
            if not _describe(value, signature, tensors):
                return False
        else:
            return False
    return True


def _matmul_settings() -> tuple:
    matmul = torch.backends.cuda.matmul
    rnn: Any = torch.backends.cudnn.rnn
    return matmul.fp32_precision, rnn.fp32_precision, matmul.allow_fp16_accumulation


def _with_tensors(value: Any, tensors: Any) -> Any:
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_with_tensors(v, tensors) for v in value])
    return next(tensors) if isinstance(value, Tensor) else value


def _record(function: Callable, args: tuple, tensors: list[Tensor], signature: tuple) -> Any:
    inputs = [tensor.detach() for tensor in tensors]  # one that is given twice gets two names
    recorder = tape.thread.recorder = tape.Recorder(inputs)
    try:
        with recorder:
            result = function(*_with_tensors(args, iter(inputs)))
    finally:
        tape.thread.recorder = None
    tape.remember(signature, recorder.tape(result) or RECORDED_CALL)
    return result


def replayed(function: F, settings: Callable[[], Any] | None = None) -> F:
    """For a function of positional arguments. `settings` gives any others that it depends on.

    A call that autograd, a tracer or a profiler has to see is made as usual.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not _has_taped_device(args):
            return function(*args)
        signature: list = [function]
        tensors: list[Tensor] = []
        observed = listeners or tape.suspensions or torch_private.is_observed()
        if observed or not _describe(args, signature, tensors):
            return function(*args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return function(*args)
        on_gpu = tensors[0].is_cuda
        device = "cuda" if on_gpu else "cpu"
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (
            *signature, backends.setting(), autocast, _matmul_settings(),
            on_gpu and torch.cuda.current_device(), settings and settings(),
        )  # fmt: skip
        entry = tape.tapes.get(key, 0)
        if callable(entry):
            if not autocast:
                return entry(*tensors)
            with torch.autocast(device, enabled=False):  # the tape has its casts
                return entry(*tensors)
        # What runs in a CUDA graph's capture avoids waiting, and so is not always the best.
        if entry + 1 == RECORDED_CALL and not (on_gpu and torch.cuda.is_current_stream_capturing()):
            return _record(function, args, tensors, key)
        if entry == 0:
            tape.remember(key, 1)
        return function(*args)

    return call  # type: ignore[return-value]


def _has_taped_device(args: tuple) -> bool:
    """By the first tensor, so that a call on a CPU pays for no signature."""
    for value in args:
        if isinstance(value, Tensor):
            return ("cuda" if value.is_cuda else "cpu" if value.is_cpu else "") in DEVICES
        if isinstance(value, tuple):
            return _has_taped_device(value)
    return False
