"""Data-parallel training in which ranks hold different numbers of counted tokens.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if DDP imports it later, it keeps the process group alive
from torch import Tensor, nn

import nlm

V, H = 50, 64


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.gru = nn.Embedding(V, H), nlm.GRU(H, H, batch_first=True)
        self.head = nlm.LinearSoftmax(H, V)

    def forward(self, ids: Tensor, target: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(ids))[0], target, reduction="sum")


device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = nn.parallel.DistributedDataParallel(Model().to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.01)

torch.manual_seed(rank)
for step in range(5):
    ids = (torch.randint(V, (8, 1), device=device) + torch.arange(17, device=device)) % V
    target = ids[:, 1:].masked_fill(torch.rand(8, 16, device=device) < rank / ranks, -100)
    count = (target != -100).sum()
    dist.all_reduce(count)
    loss = model(ids[:, :-1], target) / count  # this rank's part of the whole batch's mean
    (loss * ranks).backward()  # DDP divides the gradients by the number of ranks
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    if rank == 0:
        print(f"loss at step {step}: {loss:.3f}")
del model  # gloo can abort a process that exits while its group still has threads
dist.destroy_process_group()
