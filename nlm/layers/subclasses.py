"""The layers that `convert(model, subclass=True)` makes: nlm's, and also torch.nn's.

They are true subclasses. A `__class__` that only claimed so would mislead `parametrize`, which
builds on it, into making a plain torch layer.
"""

from torch import nn

from nlm.layers import recurrent


class RNN(recurrent.RNN, nn.RNN):
    pass


class GRU(recurrent.GRU, nn.GRU):
    pass


class LSTM(recurrent.LSTM, nn.LSTM):
    pass


# Each of them, by the class of nlm's that it extends.
SUBCLASSES: dict[type[nn.Module], type[nn.Module]] = {
    recurrent.RNN: RNN,
    recurrent.GRU: GRU,
    recurrent.LSTM: LSTM,
}


def make_subclass(module: nn.Module) -> None:
    """Of a plain layer of nlm's. Any other module stays as it is."""
    if type(module) in SUBCLASSES:
        module.__class__ = SUBCLASSES[type(module)]
