"""Every private name of PyTorch that nlm uses, so that a new release has one place to break.

CI runs the code that needs them on the oldest release too.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

assert_async = torch._assert_async
# The public decorator would import the compiler, and so Triton.
disable_compiler = torch._disable_dynamo
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
subclass_overrides_are_on = torch._C._is_torch_function_enabled
without_subclass_dispatch = torch._C._DisableTorchDispatch
make_wrapper_subclass = Tensor._make_wrapper_subclass


def transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Fused ops have no rules for them."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched` has hidden an axis of it."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def count_dispatch_modes() -> int:
    return torch._C._len_torch_dispatch_stack()


def is_observed() -> bool:
    """Whether anything would miss ops that are called past it: a mode, a tracer or a profiler."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    return bool(modes) or profiling() or transforming() or torch._C._is_tracing()


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler


def binding_of(op: Any) -> Callable:
    """The quickest way to call an ATen op."""
    return torch.empty if op is torch.ops.aten.empty.memory_format else op._op


def matmul_settings() -> tuple:
    """TF32 for cuBLAS and for cuDNN's RNNs, and float16 sums. The public properties are slow."""
    precision = torch._C._get_fp32_precision_getter
    half_sums = torch._C._get_cublas_allow_fp16_accumulation()
    return precision("cuda", "matmul"), precision("cuda", "rnn"), half_sums


def add_flop_formulas(formulas: dict[Any, Callable]) -> None:
    """To every `FlopCounterMode`, running or yet to be made.

    Registering at import would import the counter's module, and so Triton.
    """
    if module := sys.modules.get("torch.utils.flop_counter"):
        module.flop_registry.update(formulas)
        for mode in _get_current_dispatch_mode_stack():
            getattr(getattr(mode, "counter", None), "flop_registry", {}).update(formulas)


def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, which switches forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_redispatched(function: Any) -> bool:
    """Whether this call comes from a dispatch mode, which is below autograd already."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    is_op = isinstance(function, torch._ops.OpOverload)
    return is_op and torch._C._dispatch_tls_is_dispatch_key_excluded(autograd)


def is_exporting() -> bool:
    """Older compilers take `torch.compiler.is_exporting()` to be true in `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_recording() -> bool:
    """Whether a tracer's dispatch mode is on, such as that of `make_fx` or of fake tensors."""
    return any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def writes(op: Any) -> bool:
    return op._schema.is_mutable


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made this node of a graph, unless PyTorch's own op did."""
    return getattr(node, "_forward_cls", None)


def runs_while_tracing(function: Callable) -> Callable:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_under_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def version_of(tensor: Tensor) -> int:
    """It grows at every change in place."""
    return tensor._version


def onednn_linear(a: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")


def weight_names(layers: nn.RNNBase) -> list[str]:
    return layers._flat_weights_names


def call_override(module: nn.Module) -> Callable | None:
    """What calling `module` runs in place of its hooks and forward. `module.compile` sets one."""
    return module._compiled_call_impl


def input_hooks(module: nn.Module) -> list[Callable]:
    return list(module._forward_pre_hooks.values())


def output_hooks(module: nn.Module) -> list[Callable]:
    """Those that see the module's output, or its gradient."""
    tables = (module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    return [hook for table in tables for hook in table.values()]


def replace_forward_hooks(
    module: nn.Module, before: Callable | None, after: Callable | None
) -> None:
    """The compiler can trace this, and not `register_forward_hook`."""
    module._forward_pre_hooks = OrderedDict({} if before is None else {0: before})
    module._forward_hooks = OrderedDict({} if after is None else {0: after})
