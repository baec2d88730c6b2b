"""Kernels that mix features or steps: activated products and the selective scan."""
