"""The selective scan's fallbacks. They hold the states of one chunk of steps at a time.

Inside, time is the first axis and the channels are the last, where they fill the vector units.
"""

import torch
from torch import Tensor

from nlm.common.gemm import spans
from nlm.kernels.mixing.operands import CHUNK, Scan


def _by_time(operands: Scan, dtype: torch.dtype) -> list[Tensor]:
    x, delta, A, B, C = (each.to(dtype) for each in operands[:5])
    x, delta, B, C = (each.transpose(0, 1).contiguous() for each in (x, delta, B, C))
    return [x[:, :, None], delta[:, :, None], A.T.contiguous(), B[..., None], C[..., None]]


def _clear_(h: Tensor, resets: Tensor | None, t: int) -> Tensor:
    return h if resets is None else h.masked_fill_(resets[:, t, None, None], 0)


def _states(
    h: Tensor, decay: Tensor, fed: Tensor, B: Tensor, resets: Tensor | None, first: int
) -> Tensor:
    """The state after each step of a chunk."""
    states = fed * B
    for t, (new, rate) in enumerate(zip(states, decay, strict=True), start=first):
        h = new.addcmul_(rate, h if resets is None else _clear_(h.clone(), resets, t))
    return states


def scan(operands: Scan, y: Tensor, final: Tensor, kept: Tensor | None) -> None:
    x, delta, A, B, C = _by_time(operands, final.dtype)
    h = (final.zero_() if operands.state is None else final.copy_(operands.state)).mT.contiguous()
    for chunk, t in enumerate(spans(len(x), CHUNK)):
        if kept is not None:
            kept[:, chunk] = h.mT
        states = _states(h, (delta[t] * A).exp_(), delta[t] * x[t], B[t], operands.resets, t.start)
        out, h = C[t].mT @ states, states[-1]
        y[:, t] = (out if operands.D is None else out + x[t] * operands.D)[:, :, 0].transpose(0, 1)
    final.copy_(h.mT)


def scan_backward(operands: Scan, kept: Tensor, dy: Tensor, dh: Tensor) -> list[Tensor]:
    (x, delta, A, B, C), resets = _by_time(operands, dh.dtype), operands.resets
    grad_y, g = dy.to(dh.dtype).transpose(0, 1).contiguous()[:, :, None], dh.mT.contiguous()
    dx, d_delta, dB, dC = (torch.empty_like(each) for each in (x, delta, B, C))
    dA = torch.zeros_like(A)
    for chunk, t in reversed(list(enumerate(spans(len(x), CHUNK)))):
        decay, fed, h = (delta[t] * A).exp_(), delta[t] * x[t], kept[:, chunk].mT.contiguous()
        states = _states(h, decay, fed, B[t], resets, t.start)
        dC[t] = (grad_y[t] @ states.mT).mT
        grad_h = grad_y[t] * C[t]
        for i in reversed(range(len(grad_h))):
            g = _clear_(decay[i].mul_(grad_h[i].add_(g)), resets, t.start + i).clone()
            decay[i] *= _clear_(states[i - 1] if i else h.clone(), resets, t.start + i)
        to_fed = B[t].mT @ grad_h
        dB[t], dx[t] = (fed @ grad_h.mT).mT, to_fed * delta[t]
        # `decay` now holds the gradient of Δ A.
        dA += torch.mul(decay, delta[t], out=grad_h).sum((0, 1))
        d_delta[t] = to_fed * x[t] + decay.mul_(A).sum(2, keepdim=True)
    dh.copy_(g.mT)
    if operands.D is not None:
        dx += grad_y * operands.D
    dx, d_delta = (each[:, :, 0].transpose(0, 1) for each in (dx, d_delta))
    dB, dC = (each[..., 0].transpose(0, 1) for each in (dB, dC))
    return [dx, d_delta, dA.T, dB, dC, (grad_y * x).sum((0, 1, 2))]
