"""Kernels of the recurrent step."""
