"""Direct preference optimisation with TRL, scored through nlm.

    python examples/dpo.py TEXT [--plain]

The model learns to prefer each passage's true continuation to the same words shuffled.
"""

import argparse
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

import nlm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--words", type=int, default=200, help="in a passage")
parser.add_argument("--plain", action="store_true", help="leave nlm out")
options = parser.parse_args()

if not options.plain:
    nlm.patch_trl()


def pair(passage: list[str]) -> dict[str, str]:
    prompt, rest = passage[: len(passage) // 8], passage[len(passage) // 8 :]
    parts = {"prompt": prompt, "chosen": rest, "rejected": random.sample(rest, len(rest))}
    return {name: " " + " ".join(part) for name, part in parts.items()}


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        ends.append(time.perf_counter())


random.seed(0)
words, ends = options.text.read_text(encoding="utf-8-sig").split(), []
starts = range(0, 2 * options.steps * options.words, options.words)
pairs = datasets.Dataset.from_list([pair(words[i : i + options.words]) for i in starts])
with tempfile.TemporaryDirectory() as folder:
    gpu = torch.cuda.is_available()
    config = trl.DPOConfig(
        folder, per_device_train_batch_size=2, max_steps=options.steps, learning_rate=2e-5,
        use_cpu=not gpu, bf16=gpu, logging_steps=1, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.DPOTrainer(options.model, args=config, train_dataset=pairs, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

for entry in trainer.state.log_history[: options.steps]:
    print(f"loss at step {entry['step']}: {entry['loss']:.5f}")
step = statistics.median(after - before for before, after in zip(ends, ends[1:], strict=False))
peak = torch.cuda.max_memory_allocated() if gpu else 1024 * resource.getrusage(0).ru_maxrss
print(f"median step {step:.2f} s, peak memory {peak / 2**30:.2f} GiB")
