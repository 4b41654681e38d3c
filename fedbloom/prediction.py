"""Uses a finished run's model on new data."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from fedbloom import files, seeds
from fedbloom.core.wire import Vector
from fedbloom.data import folders, pixels, tables
from fedbloom.data.examples import Schema
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.errors import DataError, RunFolderError, SettingsError, explained
from fedbloom.isolation import isolated
from fedbloom.models import named, saved
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import Settings
from fedbloom.tasks import workload
from fedbloom.tasks.objective import Objective, cross_entropy, logits

Given: TypeAlias = nn.Module | Callable[[], nn.Module] | None
_BATCH = 64
_PASS_IT = "Pass a model like the run's, as model=..., to fedbloom.load_model or fedbloom.predict."


@dataclass(frozen=True)
class Predictions:
    inputs: Sequence[str]  # an image's path, or a table's file and line
    labels: list[str]
    probabilities: Vector  # (inputs, classes)
    classes: tuple[str, ...]


def load_model(run: str | Path, file: str = "model.pt", *, model: Given = None) -> nn.Module:
    """The model of a run folder, in evaluation mode.

    It is loaded into `model`, if that is given. A function is called under the run's seed for one.
    """
    folder = RunFolder(Path(run).absolute())
    folder.check_is_run()
    if not (path := folder.path / file).exists():
        raise RunFolderError(f"{run} has no {file}. To finish the run: {folder.resume_command}")
    with files.reading(path, f"This writes it again: {folder.resume_command}"):
        state = torch.load(path, weights_only=True)
    advice = _PASS_IT if model is None else ""
    if model is None:
        model = _rebuilt(folder)
    elif not isinstance(model, nn.Module):
        with isolated():
            seeds.seed_globals(folder.settings().seed, "model")
            model = model()
    with explained(RunFolderError, f"{path} does not fit the model", advice):
        saved.restore(model, state)
    return model.eval()


def _rebuilt(folder: RunFolder) -> nn.Module:
    settings = folder.settings()
    with isolated():
        try:
            task = workload.own_task(settings) if settings.task else None
            seeds.seed_globals(settings.seed, "model")  # for what is random and not in its state
            model = task.model() if task else named.build(settings, _schema(folder))
        except SettingsError as error:
            raise SettingsError(f"{error} {_PASS_IT}") from error
    with files.reading(path := folder.path / "model.json"):
        stored = json.loads(path.read_bytes()) if path.exists() else {}
    if any(stored.get(name, value) != value for name, value in saved.options(model).items()):
        raise RunFolderError(
            f"The run in {folder.path} was given an object, and {settings.task or settings.model} "
            f"without arguments makes a model with other layers or options. {_PASS_IT}"
        )
    return model


@torch.no_grad()
def predict(
    run: str | Path, data: str | Path, file: str = "model.pt", *, model: Given = None
) -> Predictions:
    """Classify a CSV's rows, a folder's images or one image, prepared as in training."""
    folder, problems = RunFolder(Path(run).absolute()), Problems()
    objective = Objective(load_model(run, file, model=model), cross_entropy, None)
    schema = _schema(folder)
    listing = _listing(Path(data), folder.settings(), schema, problems)
    inputs, scores = listing.inputs, []

    def stored(index: int) -> Vector:
        if not isinstance(inputs, Images):
            return np.asarray(inputs[index])
        shape = schema.decoded or schema.shape
        found = problems.reading(listing, index, lambda f: pixels.decode(f, shape, schema.framing))
        return np.zeros(shape, np.uint8) if found is None else found

    for start in range(0, len(listing.places), _BATCH):
        rows = range(start, min(start + _BATCH, len(listing.places)))
        batch = schema.prepare(np.stack([stored(row) for row in rows])).to(objective.device)
        output = objective.output(objective.inputs(batch))
        scores.append(logits(output).cpu().float().softmax(1))
    problems.stop()
    probabilities = torch.cat(scores).numpy()
    names = inputs.names if isinstance(inputs, Images) else listing.places
    labels = [schema.classes[index] for index in probabilities.argmax(1)]
    return Predictions(names, labels, probabilities, schema.classes)


def _schema(folder: RunFolder) -> Schema:
    if not (path := folder.path / "data.json").exists():
        raise RunFolderError(f"{folder.path} ran your own Task: use fedbloom.load_model on it.")
    with files.reading(path, f"This writes it again: {folder.resume_command}"):
        return Schema.read(path)


def _listing(path: Path, settings: Settings, schema: Schema, problems: Problems) -> Listing:
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    if not schema.images or path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return tables.read(path, settings, problems, schema.features, labelled=False)
    if not (found := folders.files_under(path) if path.is_dir() else [path]):
        raise DataError(f"{path} holds no images.")
    return Listing(str(path), [str(file) for file in found], [], folders.image_files(found))
