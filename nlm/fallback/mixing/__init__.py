"""PyTorch fallbacks of the mixing kernels."""
