"""Fast output and recurrent layers for neural language models.

What `__all__` lists, here and in `nlm.functional`, is public. Everything else may change.
"""

from nlm import functional
from nlm.functional.backends import backend
from nlm.layers.cells import GRUCell, LSTMCell, RNNCell
from nlm.layers.head import LinearSoftmax
from nlm.layers.multi_token import MultiTokenHead
from nlm.layers.recurrent import GRU, LSTM, RNN

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "LinearSoftmax",
    "MultiTokenHead",
    "RNNCell",
    "backend",
    "functional",
]
