"""PyTorch twins of the mixing kernels."""
