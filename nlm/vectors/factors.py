"""Vectors straight from text: latent semantic analysis, and its non-negative counterpart.

Both factor a sparse matrix of words by contexts, weighted by positive pointwise mutual
information with the contexts' counts smoothed, as Levy, Goldberg and Dagan (2015) advise.
"""

import warnings

import torch
from torch import Tensor

from nlm.system.memory import require
from nlm.text.vocabulary import END_ID, UNKNOWN_ID

METHODS = ("lsa", "nmf")
SMOOTHING = 0.75
UPDATES = 60
BYTES_FOR_A_PAIR = 48


def associations(ids: Tensor, V: int, window: int) -> Tensor:
    """A context is a word up to `window` away in the same line, or with 0 the line itself."""
    pairs = len(ids) * max(2 * window, 1)
    require(f"a window of {window} on {len(ids):,} tokens", BYTES_FOR_A_PAIR * pairs, ids.device)
    ids, lines = ids.long(), (ids == END_ID).cumsum(0)
    real, width = ids > UNKNOWN_ID, V if window else int(lines[-1]) + 1
    keys = [] if window else [(ids * width + lines)[real]]
    for gap in range(1, min(window, len(ids)) + 1):
        near = real[gap:] & real[:-gap] & (lines[gap:] == lines[:-gap])
        left, right = ids[:-gap][near], ids[gap:][near]
        keys += [left * V + right, right * V + left]
    cells, counts = torch.cat(keys).unique(return_counts=True)
    rows, columns, counts = cells // width, cells % width, counts.double()
    contexts = columns.bincount(counts, width) ** SMOOTHING
    information = (
        counts * contexts.sum() / rows.bincount(counts, V)[rows] / contexts[columns]
    ).log()
    kept = information > 0
    places = torch.stack([rows, columns])[:, kept]
    return torch.sparse_coo_tensor(
        places, information[kept].float(), (V, width), check_invariants=True
    )


def factor(matrix: Tensor, dimension: int, method: str) -> Tensor:
    """A vector for each row. The same matrix always gives the same."""
    require(f"{dimension:,} dimensions", 24 * dimension * sum(matrix.shape), matrix.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        rows, columns = matrix.to_sparse_csr(), matrix.T.to_sparse_csr()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        left, right = torch.rand(len(rows), dimension), torch.rand(len(columns), dimension)
        basis = torch.randn(len(columns), min(dimension + 20, *matrix.shape))
    if method == "nmf":  # Lee and Seung's updates, for the squared error
        for _ in range(UPDATES):
            right *= (columns @ left) / (right @ (left.T @ left)).clamp_(min=1e-12)
            left *= (rows @ right) / (left @ (right.T @ right)).clamp_(min=1e-12)
        return left * (right.norm(dim=0) / left.norm(dim=0).clamp(min=1e-12)).sqrt()
    for _ in range(5):  # subspace iteration, as in Halko, Martinsson and Tropp (2011)
        basis = torch.linalg.qr(columns @ (rows @ basis)).Q
    u, s, _ = torch.linalg.svd(rows @ basis, full_matrices=False)
    return (u * s.sqrt())[:, :dimension]
