"""What the kernels and the fallback both call: the GEMMs of cuBLAS and oneDNN."""
