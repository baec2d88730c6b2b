"""The output head: softmax, log-softmax and cross-entropy, fused with the matmul."""
