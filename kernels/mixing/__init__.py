"""Kernels that mix features or steps: activated matmuls and the selective scan."""
