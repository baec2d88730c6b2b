"""Where jobs run: here on the fallback, and in a worker once kernels can crash or hang."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import nlm
from nlm.bench.dry_run import Variant, compile_case
from nlm.bench.pool import NOT_RUN, Outcome, attempt, run_jobs
from nlm.functional.backends import chosen_backend, describe
from nlm.kernels.runtime.gpus import GPUSpec, gpu_of

PATIENCE = 240.0  # seconds for one job


def _within(backend: str, device: torch.device, function: Callable[[Any], Any], job: Any) -> Any:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with nlm.backend(backend):
        return function(job)


def _precompile(gpu: GPUSpec, variant: Variant) -> None:
    compile_case(variant, gpu)


@dataclass
class Runner:
    device: torch.device
    deadline: float = math.inf  # on `time.monotonic`
    verbose: bool = False  # pass on what workers print

    @property
    def backend(self) -> str:
        return chosen_backend(torch.empty(0, device=self.device), torch.float32, loss=True)

    @property
    def interpreted(self) -> bool:
        return describe(self.device, torch.float32, loss=True).endswith("interpreted")

    def run(self, function: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Outcome]:
        """One job at a time, in order."""
        if self.backend != "torch":
            inside = functools.partial(_within, self.backend, self.device, function)
            return run_jobs(
                inside, jobs, deadline=self.deadline, patience=PATIENCE, verbose=self.verbose
            )
        return (
            attempt(function, job)
            if time.monotonic() < self.deadline
            else Outcome(job, failure=NOT_RUN)
            for job in jobs
        )

    def compile(self, variants: Sequence[Variant], share: float = 1.0) -> Iterator[Outcome]:
        """Compile on every core, within a `share` of the time that is left."""
        now = time.monotonic()
        return run_jobs(
            functools.partial(_precompile, gpu_of(self.device)),
            variants,
            deadline=now + share * (self.deadline - now),
            patience=PATIENCE,
            workers=min(len(os.sched_getaffinity(0)), 16),
            verbose=self.verbose,
            environment={"TRITON_INTERPRET": "0"},
        )

    def warm(self, variants: Sequence[Variant]) -> None:
        """Compile what timed jobs would compile one by one. Those jobs report any fault."""
        if self.device.type == "cuda" and self.backend != "torch" and len(variants) > 2:
            list(self.compile(variants, share=0.25))
