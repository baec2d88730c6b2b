"""Recurrence in PyTorch's own differentiable ops.

A step is too small for a hand-written backward to win on a CPU, so these fallbacks are not run
under the kernels' autograd code, and they support double backward and `torch.func`.
"""
