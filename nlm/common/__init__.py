"""What several layers call: the GEMMs of cuBLAS and oneDNN, and a walk over nested arguments."""
