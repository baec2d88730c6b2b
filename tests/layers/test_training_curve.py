"""Twenty steps of real training through the kernels follow plain PyTorch's."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from nlm.models.recurrent import RecurrentModel
from nlm.text.corpus import make_corpus, read_text
from nlm.training import loop

PTB = Path(__file__).parents[3] / "shared/data/ptb/ptb.train.txt"


class PlainModel(nn.Module):
    def __init__(self, V, H):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(V, H), nn.LSTM(H, H), nn.Linear(H, V)
        self.embedding.weight = self.head.weight

    def forward(self, ids, targets, state):
        output, (h, c) = self.layer(self.embedding(ids), state)
        loss = cross_entropy(self.head(output).flatten(0, 1), targets.flatten())
        return loss, (h.detach(), c.detach())


@pytest.mark.skipif(not PTB.exists(), reason="needs Penn Treebank in ../shared/data/ptb")
def test_loss_curve_on_penn_treebank(kernels):
    corpus = make_corpus(read_text(PTB), "PTB")
    V = len(corpus.vocabulary)
    assert V > 9900
    batches = loop.windows(corpus.train.to(kernels.device), batch=16, window=3)
    ours, plain = (m.to(kernels.device) for m in (RecurrentModel("lstm", V, 48), PlainModel(V, 48)))
    plain.load_state_dict(ours.state_dict())
    curves = [torch.stack(list(loop.train(model, batches, 20))) for model in (ours, plain)]
    assert kernels.launched.count("nlm_exponentials") == 20
    assert kernels.launched.count("nlm_walk_back") == 20
    torch.testing.assert_close(*curves, rtol=1e-5, atol=0)
    assert curves[0][-3:].mean() < curves[0][0] - 0.2
