"""Make Triton compile for an NVIDIA GPU, and hand each launch on CPU tensors to the emulator."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from nlm.functional import backends
from nlm.kernels.runtime.gpus import GPUSpec
from nlm.kernels.runtime.offline import compiling_for
from tests.emulator.cta import Kernel
from tests.emulator.launch import Descriptor, Launch

SWIZZLE_BYTES = (0, 32, 64, 128)  # by CUtensorMapSwizzle
SCRATCH_POINTERS = 2  # Triton's own last parameters, which our kernels do not use

decoded = functools.lru_cache(32)(Kernel)


def ptx_of(compiled) -> str:
    """Tests that plant a fault replace this."""
    return compiled.asm["ptx"]


def _flattened(value, type) -> Iterator[tuple]:
    if isinstance(type, tuple | list):
        for pair in zip(value, type, strict=True):
            yield from _flattened(*pair)
    elif type != "constexpr":
        yield value, type


def _parameters(compiled, given: dict) -> Iterator:
    layouts = iter(compiled.metadata.tensordesc_meta or ())
    for name, signature in compiled.src.signature.items():
        for value, type in _flattened(given.get(name), signature):
            if isinstance(value, TensorDescriptor):
                layout = next(layouts)
                yield Descriptor(value.base, layout["block_size"], SWIZZLE_BYTES[layout["swizzle"]])
                yield from map(np.int64, (*value.shape, *value.strides))
            elif isinstance(value, torch.Tensor):
                yield value
            else:
                yield np.float32(value) if type == "fp32" else np.int64(value)
    yield from [np.int64(0)] * SCRATCH_POINTERS


@contextmanager
def emulating(gpu: GPUSpec) -> Iterator[None]:
    compile_or_find = JITFunction.run

    def run(function, *args, grid, warmup, **options):
        compiled = compile_or_find(function, *args, grid=grid, warmup=True, **options)
        if not warmup:
            facts, given = compiled.metadata, dict(zip(function.arg_names, args, strict=False))
            kernel = decoded(ptx_of(compiled), facts.num_warps, facts.shared)
            launch = Launch(kernel, (*grid, 1, 1)[:3], list(_parameters(compiled, given | options)))
            launch.run(facts.launch_cooperative_grid)
        return compiled

    with (
        compiling_for(gpu),
        triton.knobs.cache.scope(),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(backends, "_interpreting", lambda: True),  # so that CPU tensors pass
        # ptxas would take a third of the time. Kernels without machine code get their own cache.
        mock.patch.object(CUDABackend, "make_cubin", lambda *_: b"no machine code"),
    ):
        triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "nlm-emulator"))
        yield
