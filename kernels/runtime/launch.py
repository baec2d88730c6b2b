"""The one place where a kernel is started."""

import functools
import math
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from nlm.kernels.runtime.events import Launch, listeners, tell

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Triton compiles an assertion only in debug mode, which would also check every sum for overflow.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}

# While there is one, a launch on meta tensors compiles its kernel and hands it to the last.
collectors: list[Callable[[Any], None]] = []
_thread = threading.local()

if INTERPRETED:
    from nlm.kernels.runtime.interpreter import repaired


def _spare_cache() -> tempfile.TemporaryDirectory | None:
    """Triton cannot compile without a cache to write to, and a cluster's home may be read-only."""
    folder = Path(triton.knobs.cache.dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return None
    spare = tempfile.TemporaryDirectory(prefix="nlm-triton-")
    triton.knobs.cache.dir = spare.name
    return spare


_cache = _spare_cache()  # held until the process ends


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> None:
    """Run `kernel` on `device` and its current stream. An empty grid runs nothing."""
    if 0 in grid:
        return
    if listeners:
        tell(Launch(kernel.fn.__name__, math.prod(grid), 1))
    options.setdefault("enable_fp_fusion", True)  # the default until Triton 3.10
    if device.type != "meta":
        with repaired() if INTERPRETED else _current(device):
            kernel.run(*args, grid=grid, warmup=False, **options)
    elif collectors:
        collectors[-1](kernel.run(*args, grid=grid, warmup=True, **options))


def _current(device: torch.device) -> AbstractContextManager:
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


class CompiledLaunch:
    """A kernel that is compiled for its arguments, to be launched many times over.

    Triton spends most of a launch on matching arguments to compiled code. That is done once here.
    Only the `leading` arguments change between launches, and the kernel must not specialise them.
    """

    def __init__(
        self, kernel: Any, device: torch.device, leading: tuple, *args: Any, **options: Any
    ) -> None:
        options.setdefault("enable_fp_fusion", True)
        self.kernel, self.device, self.args, self.options = kernel, device, args, options
        self.compiled = None
        if not INTERPRETED and (device.type == "cuda" or (device.type == "meta" and collectors)):
            with _current(device):
                self.compiled = kernel.run(*leading, *args, grid=(1,), warmup=True, **options)

    @property
    def shared_memory(self) -> int:
        return 0 if self.compiled is None else self.compiled.metadata.shared

    def launcher(self, programs: int) -> tuple[Callable[..., Any], tuple]:
        """A function of all the arguments, and those that follow the leading ones."""
        if self.compiled is not None:
            return self.compiled[programs, 1, 1], _pointers(self.args)
        run = functools.partial(self.kernel.run, grid=(programs,), warmup=False, **self.options)
        return repaired()(run) if INTERPRETED else run, self.args


def launch_steps(kernels: list[CompiledLaunch], programs: int, steps: list[tuple]) -> None:
    """For each step's leading arguments, launch every kernel."""
    device = kernels[0].device
    for kernel in kernels if listeners else ():
        tell(Launch(kernel.kernel.fn.__name__, programs, len(steps)))
    if device.type == "meta":
        for kernel in kernels if collectors else ():
            collectors[-1](kernel.compiled)
        return
    with _current(device):
        launchers = [kernel.launcher(programs) for kernel in kernels]
        for leading in steps:
            for launcher, args in launchers:
                launcher(*leading, *args)


def _pointers(value: Any) -> Any:
    """Given a tensor, Triton's launcher asks the driver about its address every time."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return tuple(map(_pointers, value)) if isinstance(value, tuple) else value


def tma_descriptor(matrix: torch.Tensor, block: tuple[int, int]) -> TensorDescriptor:
    """A TMA descriptor. Triton encodes it before it binds a CUDA context, so this binds one.

    A thread that has made no CUDA call yet, such as autograd's, has none. Only `set_device` is sure
    to bind it: a device guard does nothing when the device's number is already right.
    """
    if not hasattr(_thread, "has_context") and matrix.is_cuda:
        with torch.cuda.device(matrix.device):
            torch.cuda.set_device(matrix.device)
        _thread.has_context = True
    return TensorDescriptor.from_tensor(matrix, list(block))


def dot_precision(dtype: torch.dtype, in_layer: bool = False) -> str:
    """`tl.dot` defaults to TF32. Take that only where PyTorch's setting for the op would."""
    setting = torch.backends.cudnn.rnn if in_layer else torch.backends.cuda.matmul
    return "tf32" if dtype == torch.float32 and setting.fp32_precision == "tf32" else "ieee"


def row_alignment(*strides: int) -> int:
    """The ALIGN of `arithmetic.rows_at` for these row strides."""
    return math.gcd(8, *strides)


def cdiv(size: int, tile: int) -> int:
    """`triton.cdiv`, without the microsecond that its constexpr wrapper costs on every launch."""
    return -(-size // tile)


def power_of_two(size: int, least: int) -> int:
    """The block that holds `size` values. Small sizes share one, and so one compiled kernel."""
    return max(1 << (size - 1).bit_length(), least)
