"""Fast output and recurrent layers for neural language models.

What `__all__` lists, here and in `nlm.functional`, is public. Everything else may change.
"""

from nlm import functional
from nlm.functional.backends import backend
from nlm.layers.cells import RNNCell
from nlm.layers.head import LinearSoftmax
from nlm.layers.multi_token import MultiTokenHead

__version__ = "0.1.0"
__all__ = ["LinearSoftmax", "MultiTokenHead", "RNNCell", "backend", "functional"]
