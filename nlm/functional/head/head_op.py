"""One call of a head function: what it wants from the logits, and what their gradient is."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.head.memory import HeadProblem, WorkspaceSizes
from nlm.functional.head.options import Inputs, Options, Shapes
from nlm.functional.head.route import Plan, Route, choose
from nlm.functional.wiring import is_capturing
from nlm.kernels.head.operands import ALL, Head, Rows, StoredLogits, aligned
from nlm.kernels.runtime import tiles

# Given tokens, classes and any stored logits of theirs, it fills its last argument with a block G,
# and gives the factors r of its rows. The gradient of X Wᵀ + b is diag(r) G.
BlockGradient = Callable[[Rows, slice, StoredLogits | None, Tensor], Tensor]

OPS: dict[str, type["HeadOp"]] = {}


class Backward(NamedTuple):
    upstream: list[Tensor]
    saved: list[Tensor]  # what the plan's forward gave, and then the op's `saved_result`
    inplace: bool  # it may overwrite those


def shapes_of(inputs: Inputs) -> Shapes:
    x, bias, teacher = inputs.x, inputs.bias, inputs.teacher_x
    N, D = x.shape
    return Shapes(
        N, D, inputs.weight.shape[0], x.dtype, x.device, 0 if bias is None else bias.itemsize,
        None if teacher is None else (teacher.dtype, teacher.shape[1]),
        inputs.top_ks is not None, inputs.top_ps is not None or inputs.min_ps is not None,
    )  # fmt: skip


def route_for(
    inputs: Inputs,
    options: Options,
    traced: bool,
    order: Tensor | None = None,
    plan: Plan | None = None,
) -> Route:
    shapes, counted = shapes_of(inputs), None if order is None else len(order)
    sums = shapes.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    settings = (sums, tiles.settings(shapes.device) if options.kernels else None)
    return choose(OPS[options.op], shapes, options, traced, counted, plan, settings)  # type: ignore[arg-type]


class HeadOp:
    """A plan drives it, a chunk of tokens at a time.

    The constructor and the `empty_` methods also serve the compiler, so they read only shapes.
    """

    plans: ClassVar[tuple[Plan, ...]] = ()  # that can take its gradients, the fastest first
    differentiable: ClassVar[int] = 1  # of its results, counted from the first
    saved_result: ClassVar[int | None] = None  # the one that backward reads

    # The tokens that enter the GEMMs, if not all do. Whatever an op keeps for each token stays in
    # the batch's own order. Only the GEMMs, and what they store, see the shorter list.
    order: Tensor | None = None
    labels: Tensor  # if it has targets: (N,), and -1 for a token that does not count

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            OPS[name] = cls

    def __init__(self, inputs: Inputs, options: Options, route: Route) -> None:
        self.inputs, self.options, self.route, self.backend = inputs, options, route, route.backend
        self.N, self.V, self.wanted = inputs.x.shape[0], route.problem.V, route.problem.wanted
        self.head = Head(
            inputs.x, inputs.weight, inputs.bias, options.temperature, options.softcap, 0,
            options.batch_invariant, options.budget, self.exact_top(), route.tiles,
        )  # fmt: skip

    def drop_tokens(self, counted: Tensor, traced: bool) -> None:
        """Leave the others out of the GEMMs. Counting them waits for the device.

        A few may stay: one so that the list is never empty, and up to seven for cuBLAS.
        """
        if is_capturing(counted.device):
            return
        order = (~counted).to(torch.uint8).argsort(stable=True)
        count = aligned(max(int(counted.sum()), 1), 8 if counted.is_cuda else 1)
        if count < self.N:
            self.order = order[:count]
            self.route = route_for(self.inputs, self.options, traced, self.order)

    def rows(self, span: slice) -> Rows:
        """Where a span of the GEMMs' tokens lies in the batch."""
        if self.order is not None:
            return self.order[span]
        return ALL if span.start == 0 and span.stop == self.N else span

    def empty(self, *shape: Any, dtype: torch.dtype | None = None) -> Tensor:
        x = self.inputs.x
        return torch.empty(shape, dtype=dtype or acc_dtype(x.dtype), device=x.device)

    @classmethod
    def workspace(cls, shapes: Shapes, options: Options) -> WorkspaceSizes:
        raise NotImplementedError

    @classmethod
    def check_budget(cls, problem: HeadProblem, shapes: Shapes, options: Options) -> None:
        """For an op with its own `backward`, whose memory the route does not know."""

    @classmethod
    def count_results(cls, options: Options) -> int:
        return 1

    def exact_top(self) -> int | None:
        """How many of a row's highest logits need float32's accuracy, if not all do."""
        return None

    def prepare(self) -> Tensor | None:
        """Begin forward. Gives which tokens count, or None if all do."""
        return None

    def forward(self, rows: Rows, store: list[Tensor]) -> object:
        """Take these tokens' logits, and fill `store` if a plan gives one."""
        raise NotImplementedError

    def results(self) -> list[Tensor]:
        raise NotImplementedError

    def empty_results(self) -> list[Tensor]:
        raise NotImplementedError

    def state(self) -> list[Tensor]:
        """The few numbers for each token that `dlogits` needs."""
        return []

    def empty_state(self) -> list[Tensor]:
        return []

    def dlogits(self, state: list[Tensor], upstream: list[Tensor]) -> BlockGradient:
        """Begin backward. `state` ends with the `saved_result`, if there is one."""
        raise NotImplementedError

    def row_factors(self, rows: Rows, exponentials: Tensor) -> Tensor:
        """For KEEP_EXPONENTIALS: make those a G. Gives the batch's r for an upstream of 1."""
        raise NotImplementedError

    def forward_and_dlogits(self, rows: Rows, out: Tensor) -> Tensor:
        """For CHUNKED: `forward`, and a `BlockGradient` of all classes for an upstream of 1."""
        raise NotImplementedError

    def backward(self, given: Backward) -> list[Tensor]:
        """For an op without `plans`, which seldom has a backward and stores nothing for one."""
        raise NotImplementedError
