"""The most that the hardware gives, measured in the run that is held against it."""

import functools
from dataclasses import dataclass, field

import torch

from nlm.bench.case import Case
from nlm.bench.measure import takes_tf32
from nlm.bench.ops import OPS
from nlm.bench.timer import time_interleaved
from nlm.common import onednn
from nlm.common.gemm import suits_onednn

TF32 = "tf32"


@dataclass
class Ceilings:
    bandwidth: float  # bytes a second that a large copy reads and writes
    flops: dict[str, float] = field(default_factory=dict)  # of a large matmul, by dtype
    tf32: list[str] = field(default_factory=list)  # the ops whose float32 may use TF32

    def flops_for(self, case: Case) -> float:
        return self.flops[TF32 if case.dtype == "float32" and case.op in self.tf32 else case.dtype]

    def limits(self, case: Case) -> dict[str, float]:
        """The seconds that a case's arithmetic, and its traffic, would take at these rates."""
        work = OPS[case.op].work(case)
        return {"compute": work.flops / self.flops_for(case), "memory": work.bytes / self.bandwidth}


def measure_ceilings(cases: list[Case], device: torch.device) -> Ceilings:
    """A ceiling is the best sample, where a contender's time is the median."""

    def best(call: functools.partial) -> float:
        call()
        return time_interleaved({"": call}, device, 0.3)[""].least

    source = torch.ones(2**26, device=device)  # larger than any cache
    ceilings = Ceilings(2 * source.nbytes / best(functools.partial(source.clone().copy_, source)))
    ceilings.tf32 = sorted({case.op for case in cases if takes_tf32(case, device)})
    size, matmul = 4096 if device.type == "cuda" else 1024, torch.backends.cuda.matmul
    before = matmul.fp32_precision
    for kind in sorted({TF32 if takes_tf32(case, device) else case.dtype for case in cases}):
        # A CPU may have no 16-bit arithmetic, and is then fastest in float32.
        widened = ["float32"] * (device.type == "cpu")
        for dtype in {kind.replace(TF32, "float32"), *widened}:
            n = size // 4 if widened and dtype != "float32" else size
            a, b, out = torch.randn(3, n, n, device=device).to(getattr(torch, dtype))
            matmul.fp32_precision = TF32 if kind == TF32 else "ieee"
            try:
                product = onednn.linear if suits_onednn(a, b, out) else torch.mm
                rate = 2 * n**3 / best(functools.partial(product, a, b))
            finally:
                matmul.fp32_precision = before
            ceilings.flops[kind] = max(rate, ceilings.flops.get(kind, 0.0))
    return ceilings
