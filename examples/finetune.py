"""Fine-tune a Hugging Face model on a text file. One line makes its loss fused.

    python examples/finetune.py book.txt --steps 20

With --plain it leaves that line out, so that the losses, time and memory can be compared.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nlm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--plain", action="store_true")
for flag, default in (("--steps", 20), ("--batch", 4), ("--length", 512)):
    parser.add_argument(flag, type=int, default=default)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(options.model).to(device).train()
if not options.plain:
    nlm.convert(model)

needed = options.steps * options.batch * options.length
text = options.text.read_text(encoding="utf-8-sig")[: 10 * needed]
ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
if len(ids) < needed:
    parser.error(f"{options.text} has {len(ids):,} tokens, and these steps need {needed:,}")

torch.manual_seed(0)
optimizer, seconds = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
for step, batch in enumerate(ids[:needed].view(options.steps, options.batch, -1).to(device)):
    start = time.perf_counter()
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss at step {step}: {loss:.6f}")
    seconds.append(time.perf_counter() - start)
print(f"median seconds a step: {statistics.median(seconds):.2f}")
