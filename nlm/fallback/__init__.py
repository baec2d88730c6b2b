"""PyTorch fallbacks of the kernels: what runs on a CPU, on Apple GPUs and on older NVIDIA GPUs."""
