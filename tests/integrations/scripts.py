"""Training scripts in the manner of well-known ones. Each takes the `convert` line as a function.

`python -m tests.integrations.scripts NAME...` prints the figures of docs/converting.md.
"""

import functools
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import nlm
from nlm.bench.timer import peak_bytes

CPU, MIB = torch.device("cpu"), 2**20


class Size(NamedTuple):
    B: int
    T: int
    D: int
    V: int


SIZE = Size(8, 256, 128, 50_257)


class Block(nn.Module):
    def __init__(self, D, linear):
        super().__init__()
        self.qkv, self.out = linear(D, 3 * D, bias=False), linear(D, D, bias=False)
        self.up, self.down = linear(D, 4 * D, bias=False), linear(4 * D, D, bias=False)

    def forward(self, x):
        qkv = self.qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, x.shape[-1:]))))


class GPT(nn.Module):
    def __init__(self, D, V, linear=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.blocks = nn.Embedding(V, D), nn.ModuleList([Block(D, linear)])
        self.lm_head = linear(D, V, bias=False)
        nn.init.normal_(self.wte.weight, std=0.02)

    def logits(self, x):
        for block in self.blocks:
            x = block(x)
        return self.lm_head(F.rms_norm(x, x.shape[-1:]))

    def forward(self, ids):
        return self.logits(self.wte(ids))


class NanoGPT(GPT):
    def __init__(self, D, V):
        super().__init__(D, V)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids, targets):
        logits = self.logits(self.wte(ids))
        flat = logits.view(-1, logits.size(-1))
        return logits, F.cross_entropy(flat, targets.view(-1), ignore_index=-1)


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype))


class NanoChat(GPT):
    def __init__(self, D, V, dtype):
        super().__init__(D, -(-V // 64) * 64, Casting)
        self.V, self.dtype = V, dtype

    def forward(self, ids, targets):
        logits = self.logits(self.wte(ids).to(self.dtype))[..., : self.V].float()
        logits = 15 * torch.tanh(logits / 15)
        return F.cross_entropy(logits.view(-1, self.V), targets.view(-1), ignore_index=-1)


def batches(size):
    """Few classes occur, so that the loss falls."""
    generator = torch.Generator().manual_seed(1)
    while True:
        ids = torch.randint(40, (size.B, size.T + 1), generator=generator) * (size.V // 40)
        yield ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def stepper(model, size, loss_of):
    optimizer, data = torch.optim.AdamW(model.parameters(), 3e-3, fused=True), batches(size)

    def step():
        (loss := loss_of(*next(data))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def autocast(dtype):
    return torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)


def nanogpt(convert, size, dtype, backend):
    model, held = torch.compile(convert(NanoGPT(size.D, size.V)), backend=backend), {}

    def loss_of(ids, targets):
        with autocast(dtype):
            held["logits"], loss = model(ids, targets)  # they live until the next step's exist
        return loss

    return stepper(model, size, loss_of)


def nanochat(convert, size, dtype, backend):
    model = torch.compile(convert(NanoChat(size.D, size.V, dtype)), dynamic=False, backend=backend)
    return stepper(model, size, model)


def litgpt(convert, size, dtype, backend):
    model = torch.compile(convert(GPT(size.D, size.V)), backend=backend)

    def loss_of(ids, targets):
        with autocast(dtype):
            logits = model(ids)
        logits, targets = logits.float().reshape(-1, size.V), targets.reshape(-1)  # as Fabric casts
        pieces = zip(logits.split(128), targets.split(128), strict=True)
        losses = [F.cross_entropy(*piece, reduction="none") for piece in pieces]
        return torch.cat(losses).sum() / (targets != -100).sum().clamp(min=1)

    return stepper(model, size, loss_of)


def lora(convert, size, steps):
    """A whole run of Trainer, which gives each step's loss."""
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=size.V, hidden_size=size.D, intermediate_size=4 * size.D, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"])
    model = peft.get_peft_model(convert(transformers.LlamaForCausalLM(config)), adapters)
    rows, _ = next(batches(size._replace(B=size.B * steps)))

    def run():
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, per_device_train_batch_size=size.B, max_steps=steps, learning_rate=1e-2,
                logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
            )  # fmt: skip
            data = [{"input_ids": ids, "labels": ids} for ids in rows]
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    return run


COMPILED = {"nanogpt": nanogpt, "nanochat": nanochat, "litgpt": litgpt}
THE_LINE = functools.partial(nlm.convert, head="lm_head", graph_break=True, strict=True)


def both(name, size, dtype, backend):
    """The plain script's step, and the converted one's."""
    torch.compiler.reset()
    return [COMPILED[name](line, size, dtype, backend) for line in (lambda model: model, THE_LINE)]


def both_loras(size, steps):
    return [
        lora(line, size, steps)
        for line in (lambda model: model, functools.partial(nlm.convert, strict=True))
    ]


def peaks(steps):
    """In MiB, beyond what was held before. The first call compiles, and makes Adam's state."""
    for step in steps:
        step()
    return [peak_bytes(step, CPU) / MIB for step in steps]


def seconds(steps, rounds=3):
    def timed(step):
        start = time.process_time()
        step()
        return time.process_time() - start

    turns = [[timed(step) for step in steps] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        name, _, dtype = name.partition(":")
        dtype = getattr(torch, dtype or "float32")
        size = SIZE if dtype == torch.float32 else SIZE._replace(D=16)  # AVX2 is slow in bfloat16
        steps = both_loras(size, 1) if name == "lora" else both(name, size, dtype, "inductor")
        print(name, dtype, "plain, converted:", *(f"{each:.0f} MiB" for each in peaks(steps)))
        if dtype == torch.float32:
            print(*(f"{each:.2f} s" for each in seconds(steps)), flush=True)
