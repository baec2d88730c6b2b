"""A checkpoint is a folder with one JSON file, which names one safetensors file and its hash.

New tensors get a new name, and the JSON is then replaced in one step. A kill at any moment
therefore leaves a whole checkpoint, the old or the new. Nothing is written through a symbolic link,
which may lead into another run.
"""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nlm.models.architecture import Architecture
from nlm.models.language import LanguageModel
from nlm.models.ngram import NGramModel
from nlm.system.files import replacing
from nlm.text.vocabulary import Vocabulary
from nlm.training.evaluation import Model
from nlm.training.recipe import Recipe

FORMAT = 2
INDEX, PLOT, LOCK = "checkpoint.json", "loss.png", ".lock"
TENSORS, DRAFTS = f"tensors-{'[0-9a-f]' * 32}.safetensors", f".{'[0-9a-f]' * 32}.part"
WEIGHTS = "model."


class CheckpointError(ValueError):
    """The checkpoint cannot be used. The message says why."""


@dataclass
class Checkpoint:
    architecture: Architecture
    recipe: Recipe
    vocabulary: Vocabulary
    text: str  # the corpus's digest
    validation: list[tuple[int, float]] = field(default_factory=list)  # steps, and the loss there
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def hold(self, model: Model, training: dict[str, Tensor]) -> None:
        """Tied weights are saved once."""
        own = model.tables if isinstance(model, NGramModel) else dict(model.named_parameters())
        self.tensors = {WEIGHTS + name: tensor for name, tensor in own.items()} | training

    def model(self, device: torch.device) -> Model:
        own = {n.removeprefix(WEIGHTS): t for n, t in self.tensors.items() if n.startswith(WEIGHTS)}
        if self.architecture.model == "ngram":
            return NGramModel(self.architecture, own)
        model = LanguageModel(self.architecture, len(self.vocabulary.tokens))
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(own[name])
        return model.to(device)


def files_of(folder: Path) -> list[Path]:
    """Those that a save replaces or deletes."""
    return [folder / INDEX, folder / PLOT, *folder.glob(TENSORS)]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Two writers would delete each other's tensors. The system frees the lock of a killed one."""
    from filelock import FileLock, Timeout

    if (folder / LOCK).is_symlink():
        (folder / LOCK).unlink(missing_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise CheckpointError(f"another run is writing to {folder}") from error
    with held:
        yield


def _seal(record: dict[str, Any]) -> str:
    """A hash of the JSON's content, whatever its layout."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    from safetensors.torch import save

    path = folder / f"tensors-{uuid.uuid4().hex}.safetensors"
    data = save({n: t.detach().cpu().contiguous() for n, t in checkpoint.tensors.items()})
    record = {
        "format": FORMAT,
        "tensors": path.name,
        "tensors_sha256": hashlib.sha256(data).hexdigest(),
    }
    record |= {name: asdict(getattr(checkpoint, name)) for name in ("architecture", "recipe")}
    record |= {"text": checkpoint.text, "validation": checkpoint.validation}
    record |= {"vocabulary": asdict(checkpoint.vocabulary)}
    with replacing(path) as draft:
        draft.write_bytes(data)
    with replacing(folder / INDEX, follow_symlinks=False) as draft:
        sealed = record | {"sha256": _seal(record)}
        draft.write_text(json.dumps(sealed, indent=1) + "\n", encoding="utf-8")
    for stale in (*folder.glob(TENSORS), *folder.glob(DRAFTS)):
        if stale != path:
            stale.unlink()


def _read_record(folder: Path) -> dict[str, Any]:
    index = folder / INDEX
    if not index.is_file():
        raise CheckpointError(f"{folder} is no checkpoint: it has no {INDEX}")
    try:
        record = json.loads(index.read_text(encoding="utf-8-sig"))
        version, sealed = record["format"], record.pop("sha256", None)
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{index} is damaged: {error}") from error
    if version not in range(1, FORMAT + 1):
        raise CheckpointError(f"{index} has format {version!r}, and this nlm reads 1 to {FORMAT}")
    if sealed != _seal(record):
        raise CheckpointError(f"{index} is damaged or was edited: it does not match its hash")
    if version == 1:  # its tokens are spelt as its text had them
        record["vocabulary"]["normalize"] = False
    return record


def load_checkpoint(folder: Path) -> Checkpoint:
    from safetensors.torch import load

    record, data = _read_record(folder), None
    while data is None:
        path = folder / Path(record["tensors"]).name
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # a run may have saved since, and deleted it
            stale, record = record, _read_record(folder)
            if record == stale:
                raise CheckpointError(f"{folder} is damaged: {path.name} is missing") from None
    if hashlib.sha256(data).hexdigest() != record["tensors_sha256"]:
        raise CheckpointError(f"{folder} is damaged: {path.name} does not match its hash")
    settings = (Architecture(**record["architecture"]), Recipe(**record["recipe"]))
    validation = [(step, loss) for step, loss in record["validation"]]
    vocabulary = Vocabulary(**record["vocabulary"])
    return Checkpoint(*settings, vocabulary, record["text"], validation, load(data))
