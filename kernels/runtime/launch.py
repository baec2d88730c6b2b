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

from nlm.kernels.runtime import tape
from nlm.kernels.runtime.events import Launch, listeners, tell

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Triton compiles an assertion only in debug mode, which would also check every sum for overflow.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}

# While there is one, a launch on meta tensors compiles its kernel and hands it to the last.
collectors: list[Callable[[Any], None]] = []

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
    if (recorder := tape.thread.recorder) is None:
        _start(kernel, grid, device, *args, **options)
        return
    with recorder.pause():
        compiled = _start(kernel, grid, device, *args, **options)
    recorder.launches += 1
    args = tuple(_taped(each) for each in args)
    if INTERPRETED or _is_elsewhere(device):
        recorder.add(functools.partial(_start, kernel, grid, device, **options), args, {}, None)
    else:  # compiled code takes every parameter by position, and has its options built in
        args += tuple(options[name] for name in kernel.arg_names[len(args) :])
        recorder.add(_direct(compiled, grid, device), args, {}, None, pointers=True)


def _direct(compiled: Any, grid: tuple[int, ...], device: torch.device) -> Callable[..., None]:
    """Launch compiled code as Inductor does, or by Triton's own way if a tool has hooked that."""
    grid = (*grid, 1, 1)[:3]
    hooked, hooks = compiled[grid], triton.knobs.runtime
    run, current_stream = compiled.run, triton.runtime.driver.active.get_current_stream
    handles = (compiled.function, compiled.packed_metadata, None, None, None)

    def start(*args: Any) -> None:
        if getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):
            hooked(*args)
        else:
            run(*grid, current_stream(device.index), *handles, *args)

    return start


def _taped(argument: Any) -> Any:
    if not isinstance(argument, TensorDescriptor):
        return argument
    return tape.Rebuilt(describe, (argument.base, tuple(argument.block_shape)))


def _is_elsewhere(device: torch.device) -> bool:
    return device.type == "cuda" and device.index != torch.cuda.current_device()


def _start(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
) -> Any:
    """Gives the compiled kernel, if one ran."""
    options.setdefault("enable_fp_fusion", True)  # the default until Triton 3.10
    if device.type == "meta":
        if collectors:
            collectors[-1](kernel.run(*args, grid=grid, warmup=True, **options))
        return None
    if INTERPRETED:
        with repaired():
            return kernel.run(*args, grid=grid, warmup=False, **options)
    if _is_elsewhere(device):
        with torch.cuda.device(device):
            return kernel.run(*args, grid=grid, warmup=False, **options)
    return kernel.run(*args, grid=grid, warmup=False, **options)


class Prepared:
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
        if device.type == "cuda" or (device.type == "meta" and collectors):
            with _current(device):
                self.compiled = kernel.run(*leading, *args, grid=(1,), warmup=True, **options)

    @property
    def shared_memory(self) -> int:
        return 0 if self.compiled is None else self.compiled.metadata.shared

    def launcher(self, programs: int) -> Callable[..., None]:
        """A function of all the arguments."""
        if self.compiled is not None:
            return _direct(self.compiled, (programs,), self.device)
        return functools.partial(_start, self.kernel, (programs,), self.device, **self.options)


def launch_in_turn(kernels: list[Prepared], programs: int, rounds: list[tuple]) -> None:
    """For each round's leading arguments, launch every kernel."""
    device = kernels[0].device
    for kernel in kernels if listeners else ():
        tell(Launch(kernel.kernel.fn.__name__, programs, len(rounds)))
    if device.type == "meta":
        for kernel in kernels if collectors else ():
            collectors[-1](kernel.compiled)
        return
    with _current(device):
        launchers = [kernel.launcher(programs) for kernel in kernels]
    compiled = kernels[0].compiled is not None
    run = functools.partial(_run_rounds, device, launchers, rounds)
    arguments, recorder = tuple(kernel.args for kernel in kernels), tape.thread.recorder
    with nullcontext() if recorder is None else recorder.pause():
        run(*(_pointers(arguments) if compiled else arguments))
    if recorder is not None:
        recorder.launches += 1
        recorder.add(run, arguments, {}, None, pointers=compiled)


def _pointers(value: Any) -> Any:
    """Given a tensor, Triton's launcher asks the driver about its address every time."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    return tuple(map(_pointers, value)) if isinstance(value, tuple) else value


def _run_rounds(
    device: torch.device, launchers: list[Callable], rounds: list[tuple], *args: Any
) -> None:
    with _current(device):
        for leading in rounds:
            for launcher, own in zip(launchers, args, strict=True):
                launcher(*leading, *own)


def _current(device: torch.device) -> AbstractContextManager:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def describe(matrix: torch.Tensor, block: tuple[int, int]) -> TensorDescriptor:
    """A TMA descriptor. Triton encodes it before it binds a CUDA context, so this binds one.

    A thread that has made no CUDA call yet, such as autograd's, has none. Only `set_device` is sure
    to bind it: a device guard does nothing when the device's number is already right.
    """
    if not _thread.has_context and matrix.is_cuda:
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


def count_tiles(size: int, tile: int) -> int:
    """`triton.cdiv`, without the microsecond that its constexpr wrapper costs on every launch."""
    return -(-size // tile)


def power_of_two(size: int, least: int) -> int:
    """The block that holds `size` values. Small sizes share one, and so one compiled kernel."""
    return max(1 << (size - 1).bit_length(), least)
