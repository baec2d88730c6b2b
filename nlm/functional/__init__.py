"""The public ops. Each runs Triton kernels on a supported GPU, and PyTorch anywhere else."""

from nlm.functional.head.cross_entropy import linear_cross_entropy
from nlm.functional.head.softmax import linear_log_softmax, linear_softmax
from nlm.functional.recurrent import rnn_step

__all__ = ["linear_cross_entropy", "linear_log_softmax", "linear_softmax", "rnn_step"]
