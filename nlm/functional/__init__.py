"""The public ops. Each runs Triton kernels on a supported GPU, and PyTorch anywhere else."""

from nlm.functional.head.cross_entropy import linear_cross_entropy
from nlm.functional.head.kl_div import linear_kl_div
from nlm.functional.head.logprobs import linear_logprobs
from nlm.functional.head.sampling import linear_sample
from nlm.functional.head.softmax import linear_log_softmax, linear_softmax
from nlm.functional.head.topk import linear_topk
from nlm.functional.mixing.linear import gated_linear, window_linear
from nlm.functional.mixing.scan import selective_scan
from nlm.functional.recurrent.steps import gru_step, lstm_step, rnn_step

__all__ = [
    "gated_linear",
    "gru_step",
    "linear_cross_entropy",
    "linear_kl_div",
    "linear_log_softmax",
    "linear_logprobs",
    "linear_sample",
    "linear_softmax",
    "linear_topk",
    "lstm_step",
    "rnn_step",
    "selective_scan",
    "window_linear",
]
