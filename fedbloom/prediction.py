"""Uses a finished run's model on new data."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from fedbloom import files, seeds
from fedbloom.core.wire import Vector
from fedbloom.data import cache, features, folders, readers
from fedbloom.data.listing import Images, Listing, Reading, joined
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, RunFolderError, SettingsError, explained, nearest
from fedbloom.isolation import isolated
from fedbloom.models import named, saved
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import FOR_NEW_DATA, SITES, by_name
from fedbloom.tasks import workload
from fedbloom.tasks.objective import Objective, cross_entropy
from fedbloom.tasks.targets import target_of

Given: TypeAlias = nn.Module | Callable[[], nn.Module] | None
_IMAGES, _ROWS = 64, 1024  # in a batch
_PASS_IT = "Pass a model like the run's, as model=..., to fedbloom.load_model or fedbloom.predict."


@dataclass(frozen=True)
class Predictions:
    inputs: Sequence[str]  # an image's path, or a table's file and line
    labels: list[Any]  # the names of classes, or numbers
    probabilities: Vector  # (inputs, classes)
    classes: tuple[str, ...]
    identifiers: dict[str, list[str]]  # the table's id columns, as they are written
    notes: list[str]  # on how the data was read

    def rows(self) -> Iterator[Sequence[str]]:
        """As a table, from its header on."""
        columns = [("input", self.inputs)]
        if self.classes:
            sure = [f"{value:.4f}" for value in self.probabilities.max(1).tolist()]
            columns += [("label", self.labels), ("probability", sure)]
        else:
            columns.append(("label", [f"{value:.10g}" for value in self.labels]))
        columns += self.identifiers.items()
        for name, values in zip(self.classes, self.probabilities.T.tolist(), strict=True):
            columns.append((f"probability-{name}", [f"{value:.8g}" for value in values]))
        yield [name for name, _ in columns]
        yield from zip(*(cells for _, cells in columns), strict=True)


def load_model(
    run: str | Path, file: str = "model.pt", *, model: Given = None, client: int | str | None = None
) -> nn.Module:
    """The model of a run folder, in evaluation mode.

    It is loaded into `model`, if that is given. A function is called under the run's seed for one.
    Where clients have models of their own, `client` is the name or the id of one.
    """
    folder = RunFolder(Path(run).absolute())
    folder.check_is_run()
    if not (path := folder.path / file).exists():
        raise RunFolderError(f"{run} has no {file}. To finish the run: {folder.resume_command}")
    with files.reading(path, f"This writes it again: {folder.resume_command}"):
        state = torch.load(path, weights_only=True)
    if (folder.path / "personal").is_dir():
        with files.reading(own := _personal_file(folder, client)):
            state |= torch.load(own, weights_only=True)
    elif client is not None:
        raise SettingsError(f"All clients of {run} have the same model. Leave the client out.")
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


def _personal_file(folder: RunFolder, client: int | str | None) -> Path:
    if folder.settings().dataset == SITES:
        raise RunFolderError("Each site has its own model, in its results/. The server has none.")
    names = _schema(folder).clients if (folder.path / "data.json").exists() else ()
    ids = sorted(int(p.stem) for p in (folder.path / "personal").glob("[0-9]*.pt"))
    known = {names[i] if names else str(i): i for i in ids}
    if client is None:
        some = ", ".join(list(known)[:12]) + ", ..." * (len(known) > 12)
        raise SettingsError(f"Each client has its own model. Set client, or --client, to: {some}.")
    found = [*names].index(str(client)) if str(client) in names else client
    if str(found) not in map(str, ids):
        raise SettingsError(f"No client {client!r} has trained. {nearest(str(client), known)}")
    return folder.path / "personal" / f"{found}.pt"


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
    run: str | Path,
    data: str | Path,
    file: str = "model.pt",
    *,
    model: Given = None,
    client: int | str | None = None,
    **reading: Any,
) -> Predictions:
    """For a table's rows, a folder's images or one image, prepared as in training.

    The other keywords are those settings of `FOR_NEW_DATA` in which it differs from the run's.
    """
    folder, problems = RunFolder(Path(run).absolute()), Problems()
    objective = Objective(load_model(run, file, model=model, client=client), cross_entropy, None)
    if odd := sorted(by_name(reading).keys() - set(FOR_NEW_DATA)):
        raise SettingsError(f"predict cannot set {odd[0]}. {nearest(odd[0], FOR_NEW_DATA)}")
    how = Reading(folder.settings().replace(**reading), problems, schema := _schema(folder), False)
    listing, target = _listing(Path(data), how, schema), target_of(schema)
    labels, probabilities, notes = [], [], list(listing.remarks)
    for batch in _batches(listing, schema, problems, notes):
        output = objective.output(objective.inputs(schema.prepare(batch).to(objective.device)))
        some, shares = target.decode(output)
        labels += some
        probabilities.append(shares)
    problems.stop()
    unseen = {} if schema.images else features.unseen(listing, schema)
    notes += [f"{n!r} has an unknown category in {count:,} row(s)" for n, count in unseen.items()]
    return Predictions(
        inputs=list(listing.inputs.names if isinstance(listing.inputs, Images) else listing.places),
        labels=labels,
        probabilities=np.concatenate(probabilities),
        classes=schema.classes,
        identifiers={name: texts.tolist() for name, texts in listing.identifiers.items()},
        notes=notes,
    )


def _batches(
    listing: Listing, schema: Schema, problems: Problems, notes: list[str]
) -> Iterator[Vector]:
    if not schema.images:
        inputs, _ = features.encode(listing, schema, problems)
        problems.stop()
        yield from np.split(inputs, range(_ROWS, len(inputs), _ROWS))
        return
    size = cache.Size(framing=schema.framing, levels=schema.levels, old=schema.format == 1)
    clipped: list[str] = []
    decode = partial(size.decode, shape=(shape := schema.decoded or schema.shape))
    for start in range(0, len(listing), _IMAGES):
        rows = range(start, min(start + _IMAGES, len(listing)))
        found = [cache.reading(listing, row, decode, problems) for row in rows]
        for row, image in zip(rows, found, strict=True):
            if image and image.clipped and not schema.levels:
                problems.add(listing.places[row], cache.OUT_OF_RANGE)
            elif image and image.clipped:
                clipped.append(listing.places[row])
        images = [image.values if image else np.zeros(shape, np.uint8) for image in found]
        deep = any(image.dtype == np.uint16 for image in images)
        yield np.stack([*map(cache.widened, images)] if deep else images)
    if clipped:
        levels = "{:g} to {:g}".format(*schema.levels)
        notes.append(
            f"{len(clipped):,} image(s) go beyond training's {levels}, as {clipped[0]} does"
        )


def _schema(folder: RunFolder) -> Schema:
    if not (path := folder.path / "data.json").exists():
        raise RunFolderError(f"{folder.path} ran your own Task: use fedbloom.load_model on it.")
    with files.reading(path, f"This writes it again: {folder.resume_command}"):
        return Schema.read(path)


def _listing(path: Path, how: Reading, schema: Schema) -> Listing:
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    if not schema.images or (path.is_file() and path.suffix.lower() in readers.FILES):
        source = readers.source(str(path))
        parts = source.testing(how) if path.is_file() else []
        return joined(parts or [*source.training(how).values(), *source.testing(how)], schema)
    if not (found := folders.files_under(path) if path.is_dir() else [path]):
        raise DataError(f"{path} holds no images.")
    return Listing(str(path), [str(file) for file in found], None, folders.image_files(found))
