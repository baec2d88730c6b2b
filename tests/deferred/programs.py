"""Random programs on a head's logits. A seed gives the same program for real and deferred ones."""

import contextlib
import copy
import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

B, T, D, V = 3, 4, 6, 11


class StraightThrough(torch.autograd.Function):
    """The values of one tensor, and the gradient for another."""

    forward = staticmethod(lambda ctx, values, receiver: values)
    backward = staticmethod(lambda ctx, gradient: (None, gradient))


class Flip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z[torch.arange(len(z)).flip(0)])
    backward = staticmethod(lambda ctx, gradient: gradient)


def ids_for(z, axis=-1, ignored=False):
    ids = torch.randint(z.shape[axis], z.movedim(axis, -1).shape[:-1])
    return ids.masked_fill(torch.rand(ids.shape) < 0.3 * ignored, -100)


def built(z):
    return torch.stack([z.detach()])[0]


def quietly(function):
    return lambda z, p: torch.no_grad()(function)(z, p)


def hooked(z, p):
    mask = torch.rand(z.shape, dtype=z.dtype)
    hooks = [lambda g: g * mask, lambda g: p.seen.append(g.clone()), lambda g: None, lambda g: g]
    _ = z.grad_fn  # or torch 2.13 crashes on any view whose base has changed in place
    z.register_hook(p.random.choice(hooks))
    return z


def retained(z, p):
    z.retain_grad()
    p.retained.append(z)
    return z


def unseen(write):
    """By autograd. It would spoil the real gradient of an op that has saved the tensor."""

    def statement(z, p):
        saving = {*RESULTS, *ROW_WISE, *OF_TWO, "cap", "tanh_", "log_softmax"}
        if not saving & dict(p.trace).keys():
            write(z)
        return z

    return statement


def node_hooked(z, p):
    """The scaling's gradient passes straight through it."""
    z = z * 2
    if z.grad_fn is not None:
        z.grad_fn.register_hook(lambda inputs, outputs: (outputs[0], None))
    return z


def changed_operand(z, p):
    shift = torch.randn(z.shape[-1], dtype=z.dtype)
    z = z - shift
    shift.zero_()
    return z


def overwritten(z, p):
    z[0] = -2.0
    return z


DEFERRED = {
    "flatten": lambda z, p: z.reshape(-1, z.shape[-1]),
    "view": lambda z, p: z.view(-1, V),
    "shift": lambda z, p: z[..., :-1, :],
    "stride": lambda z, p: z[::2],
    "last": lambda z, p: z[-1],
    "unsqueeze": lambda z, p: z[None],
    "swap": lambda z, p: z.transpose(0, -2),
    "classes second": lambda z, p: z.transpose(1, -1),
    "split": lambda z, p: p.random.choice(z.split(2)),
    "chunk": lambda z, p: p.random.choice(torch.chunk(z, 3, dim=-2)),
    "unbind": lambda z, p: p.random.choice(list(z)),
    "mask": lambda z, p: z[torch.rand(z.shape[:-1]) < 0.7],
    "index": lambda z, p: z[torch.randint(len(z), (4,))],
    "index_select": lambda z, p: z.index_select(-2, torch.randint(z.shape[-2], (2,))),
    "contiguous": lambda z, p: z.contiguous(),
    "clone": lambda z, p: z.clone(),
    "detach": lambda z, p: z.detach(),
    "double": lambda z, p: z.double(),
    "mul": lambda z, p: 1.5 * z,
    "div": lambda z, p: z / 2,
    "mul_": lambda z, p: z.mul_(0.5),
    "div_": lambda z, p: z.div_(0.8),
    "neg": lambda z, p: -z,
    "cap": lambda z, p: 3 * torch.tanh(z / 3),
    "tanh_": lambda z, p: z.tanh_(),
    "bias": lambda z, p: z + torch.randn(1, V, dtype=z.dtype),
    "bias_": lambda z, p: z.add_(torch.randn(V)),
    "trained bias": lambda z, p: p.bias + z,
    "log_softmax": lambda z, p: z.log_softmax(-1),
    "some classes": lambda z, p: z[..., 1:],
}
ROW_WISE = {
    "softmax": lambda z, p: z.softmax(-1),
    "square": lambda z, p: z * z / 4,
    "sigmoid cap": lambda z, p: 5 * torch.sigmoid((z + 1) / 2),
    "clamp": lambda z, p: z.clamp(-0.7, 0.9),
    "clamp_": lambda z, p: z.clone().clamp_(max=0.9),
    "maximum": lambda z, p: torch.maximum(z, -z / 2),
    "where": lambda z, p: torch.where(z > 0.1, z, 0.3 * z),
    "masked_fill": lambda z, p: z.masked_fill(torch.rand(z.shape[-1]) < 0.3, -4.0),
    "temperature": lambda z, p: z / (1 + p.bias[0].abs()),
    "class scales": lambda z, p: z * p.bias[: z.shape[-1]],
    "trained bias_": lambda z, p: z.clone().add_(p.bias[: z.shape[-1]]),
    "row scales": lambda z, p: z * torch.rand(*z.shape[:-1], 1, dtype=z.dtype),
    "normalised": lambda z, p: z - z.logsumexp(-1, keepdim=True),
    "centred": lambda z, p: z - z.mean(-1, keepdim=True),
    "changed operand": changed_operand,
}
OF_TWO = {
    "sum of two": lambda z, p: z + p.random.choice(p.tensors),
    "second head": lambda z, p: z * p.teacher(p.x.flip(0)),
    "noise": lambda z, p: torch.randn(z.shape, dtype=z.dtype) - z,
}
OTHERS = {
    "hook": hooked,
    "retain_grad": retained,
    "leaf": lambda z, p: retained(z.detach().requires_grad_(), p),
    "quiet scaling": quietly(lambda z, p: z.mul_(2)),
    "quiet cast": quietly(lambda z, p: z.double()),
    "through data": unseen(lambda z: z.data.mul_(2)),
    "through numpy": unseen(lambda z: z.detach().numpy().__imul__(2)),
    "setitem": overwritten,
    "node hook": node_hooked,
    "column": lambda z, p: z[..., 2],
    "unsqueeze_": lambda z, p: z.unsqueeze_(0),
    "expand": lambda z, p: z.expand(2, *z.shape),
    "all entries": lambda z, p: z.reshape(2, -1),
    "log_softmax of rows": lambda z, p: z.log_softmax(0),
    "cat": lambda z, p: torch.cat([z, z]),
    "deepcopy": lambda z, p: copy.deepcopy(z.detach()),
    "straight through": lambda z, p: StraightThrough.apply(z[0], z[-1]),
    "flip": lambda z, p: Flip.apply(z),
}


def cross_entropy(z, p, function=F.cross_entropy):
    options = {"reduction": p.random.choice(["mean", "sum", "none"])}
    if p.random.random() < 0.25:
        options["weight"] = torch.rand(z.shape[-1], dtype=z.dtype)
    if p.random.random() < 0.25 and function is F.cross_entropy:
        options["label_smoothing"] = 0.1
    z = z.movedim(-1, 1) if z.dim() > 2 and z.shape[-1] >= V - 2 else z
    return function(z, ids_for(z, min(1, z.dim() - 1), ignored=True), **options)


def rank(z, p):
    """It needs a gathered value to equal the built one, which only one copy of a row can."""
    z = z[0] if z.stride(0) == 0 else z
    return (z > z.gather(-1, ids_for(z)[..., None])).sum(-1)


def in_a_loop(z, p):
    read = p.random.choice([cross_entropy, entropy, REDUCTIONS["log-probability"]])
    steps = z.unbind(-2) if p.random.random() < 0.5 else (z[..., t, :] for t in range(z.shape[-2]))
    return sum(read(each, p).sum() for each in steps)


def entropy(z, p):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def inferred(z, p):
    with torch.inference_mode():
        result = (2 * z[-1:]).logsumexp(-1)
    return result.clone()


REDUCTIONS = {
    "cross_entropy": cross_entropy,
    "log-probability": lambda z, p: z.log_softmax(-1).gather(-1, ids_for(z)[..., None]),
    "probability": lambda z, p: z.softmax(-1).take_along_dim(ids_for(z)[..., None], -1),
    "blank": lambda z, p: z.log_softmax(-1)[..., 0] + 0,
    "two classes": lambda z, p: z[..., [1, -1]],
    "entropy": entropy,
    "mean": lambda z, p: z.mean(),
    "var": lambda z, p: z.var(-1),
    "max": lambda z, p: z.amax(-1),
    "loop": in_a_loop,
    "self-distillation": lambda z, p: F.kl_div(
        z.log_softmax(-1), (z / 2).softmax(-1), reduction="batchmean"
    ),
}
RESULTS = {
    **REDUCTIONS,
    "topk": lambda z, p: z.topk(2).values,
    "soft targets": lambda z, p: F.cross_entropy(z, torch.rand(z.shape, dtype=z.dtype)),
    "rows and ids": lambda z, p: z[torch.arange(len(z)), ids_for(z)],
    "rank of log-probability": lambda z, p: rank(z.log_softmax(-1), p),
    "cross_entropy again": cross_entropy,
    "nll_loss": lambda z, p: cross_entropy(z, p, F.nll_loss),
    "gather": lambda z, p: z.gather(-1, torch.stack([ids_for(z), ids_for(z)], -1)),
    "logsumexp": lambda z, p: torch.logsumexp(z, dim=-1, keepdim=p.random.random() < 0.5),
    "quiet logsumexp": quietly(lambda z, p: z.logsumexp(-1)),
    "argmax": lambda z, p: z.argmax(p.random.choice([-1, 1])),
    "sum": lambda z, p: z.sum(-1),
    "checkpoint": lambda z, p: checkpoint(lambda z: z.logsumexp(-1).exp(), z, use_reentrant=False),
    "inference": inferred,
    "rank": rank,
    "values": lambda z, p: z * 1.0 + 1,
    "tolist": lambda z, p: torch.tensor(z.tolist()),
}


class Program:
    """It leaves out a statement that raises, and tells which did."""

    def __init__(self, seed, kind):
        torch.manual_seed(seed)
        self.random, self.seen, self.retained, self.trace = random.Random(seed), [], [], []
        self.head = kind(D, V, bias=seed % 2 == 0, dtype=torch.float64)
        self.head.weight.requires_grad_(seed % 5 > 0)
        self.x = torch.randn(B, T, D, dtype=torch.float64, requires_grad=True)
        self.teacher = kind(D, V, dtype=torch.float64).requires_grad_(seed % 3 > 0)
        self.bias = torch.randn(V, dtype=torch.float64, requires_grad=True)

    def statement(self, table, tensors):
        name = self.random.choice(list(table))
        z = self.random.choice(tensors[-1:] * 3 + tensors)
        result = None
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            result = table[name](z, self)
        facts = result is not None and (result.shape, result.dtype, result.requires_grad)
        self.trace.append((name, facts))
        return [] if result is None else [result]

    def run(self):
        self.tensors = tensors = [self.head(self.x)]
        results, tables = [], [DEFERRED, ROW_WISE, OF_TWO, OTHERS, RESULTS]
        for _ in range(self.random.randint(2, 9)):
            [table] = self.random.choices(tables, [5, 2, 0.6, 1.5, 2.5])
            (results if table is RESULTS else tensors).extend(self.statement(table, tensors))
        results += self.statement(RESULTS, tensors)
        self.found = {"results": [built(each) for each in results]}
        terms = [(each * torch.rand(each.shape)).nansum() for each in results if each.requires_grad]
        self.loss = sum(terms)
        return self

    def backward(self):
        leaves = [self.x, self.bias, *self.head.parameters(), *self.teacher.parameters()]
        mode = self.random.choices(["once", "twice", "second order"], [6, 1, 1])[0]
        if torch.is_tensor(self.loss) and mode == "second order":
            [dx] = torch.autograd.grad(self.loss, self.x, create_graph=True, materialize_grads=True)
            (self.loss + dx.square().sum()).backward()
        elif torch.is_tensor(self.loss):
            for kept in (True, False)[mode == "once" :]:
                self.loss.backward(retain_graph=kept)
        gradients = [each.grad for each in leaves + self.retained]
        self.found["gradients"] = [
            0 * self.x.sum() if g is None or not g.any() else built(g) for g in gradients
        ]
        self.found |= {"hooks": self.seen, "tensors": [built(z) for z in self.tensors]}
