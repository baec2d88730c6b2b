"""Logits that are built only if something mixes their rows, or reads them whole.

They are a tensor subclass that lives below autograd, so grad mode, views, in-place ops and hooks
are PyTorch's own. docs/design.md follows them through forward and backward.
"""
