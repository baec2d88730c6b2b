"""The loss curve."""

from pathlib import Path

import numpy as np

from nlm.system.files import replacing

POINTS = 200


def save_loss_plot(path: Path, losses: list[float], validation: list[tuple[int, float]]) -> None:
    from matplotlib.figure import Figure

    parts = np.array_split(np.array(losses), min(len(losses), POINTS))
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.cumsum([len(part) for part in parts]), [p.mean() for p in parts], label="training")
    if validation:
        axes.plot(*zip(*validation, strict=True), "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss, in nats a token")
    axes.legend()
    with replacing(path, follow_symlinks=False) as draft:
        figure.savefig(draft, format="png", dpi=120)
