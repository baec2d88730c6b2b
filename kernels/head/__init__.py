"""Kernels of the output head. `launchers` is the entry; importing this package loads no Triton."""
