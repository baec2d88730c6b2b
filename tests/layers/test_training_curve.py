"""Twenty steps of real training through the kernels follow plain PyTorch's."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from nlm.models.architecture import Architecture
from nlm.models.language import LanguageModel
from nlm.text.corpus import make_corpus
from nlm.text.reading import read_pieces
from nlm.text.vocabulary import Vocabulary
from nlm.training.recipe import Recipe
from nlm.training.trainer import Trainer

PTB = Path(__file__).parents[3] / "shared/data/ptb/ptb.train.txt"


class PlainModel(nn.Module):
    def __init__(self, V, H):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(V, H), nn.LSTM(H, H, batch_first=True)
        self.head = nn.Linear(H, V)
        self.embedding.weight = self.head.weight

    def forward(self, ids, targets, state):
        output, (h, c) = self.layer(self.embedding(ids), state or None)
        loss = cross_entropy(self.head(output).flatten(0, 1), targets.flatten())
        return loss, (h.detach(), c.detach())


@pytest.mark.skipif(not PTB.exists(), reason="needs Penn Treebank in ../shared/data/ptb")
def test_loss_curve_on_penn_treebank(kernels):
    corpus = make_corpus(read_pieces(PTB), "PTB", Vocabulary())
    V = len(corpus.vocabulary.tokens)
    assert V > 9900
    ours, plain = LanguageModel(Architecture("lstm", 48, dropout=0.0), V), PlainModel(V, 48)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(ours.parameters()), plain.parameters()
    )
    curves = []
    for model in (ours, plain):
        trainer = Trainer(
            model.to(kernels.device), Recipe(steps=20, batch=16, length=3), corpus.train, V
        )
        for _ in range(20):
            trainer.step()
        trainer.read_losses()
        curves.append(torch.tensor(trainer.losses))
    assert kernels.launched.count("nlm_exponentials") == 20
    assert kernels.launched.count("nlm_recurrent_backward") == 20
    torch.testing.assert_close(*curves, rtol=1e-5, atol=0)
    assert curves[0][-3:].mean() < curves[0][0] - 0.2
