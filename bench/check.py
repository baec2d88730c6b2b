"""How far a contender's results are from the float64 formula."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from nlm.bench.case import Case, Contender, Forward, Judge, Step, Tensors, stepper


def widen(tensors: Tensors) -> Tensors:
    return {
        name: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in tensors.items()
    }


def against(wanted: list[Tensor]) -> Judge:
    return functools.partial(worst_error, wanted=[result.detach().float() for result in wanted])


def in_float64(
    formula: Contender, stepper: Callable[[Forward, Tensors], Step] = stepper
) -> Callable[[Case, Tensors], Judge]:
    """The judge of an op whose formula fits in memory whole."""

    def judge(case: Case, tensors: Tensors) -> Judge:
        wide = widen(tensors)
        return against(stepper(formula(case, wide), wide)())

    return judge


def worst_error(results: list[Tensor], wanted: list[Tensor]) -> float:
    def error(result: Tensor, truth: Tensor) -> float:
        if result.shape != truth.shape:
            return math.inf
        distance = (result - truth).norm()
        return (distance / truth.norm()).nan_to_num(math.inf, math.inf).item() if distance else 0.0

    return max(error(result, truth) for result, truth in zip(results, wanted, strict=True))
