"""`simulate`: one experiment, start to finish."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedbloom import references, seeds
from fedbloom.config import anchored
from fedbloom.engines import cluster, flower
from fedbloom.engines.local import LocalGrid
from fedbloom.errors import DivergedError, FedbloomError, SettingsError, nearest
from fedbloom.node.app import app as client_app
from fedbloom.runs.folder import Row, RunFolder
from fedbloom.runs.progress import Display, Listener
from fedbloom.server import experiment
from fedbloom.server.preparation import prepared, tried
from fedbloom.settings import Settings
from fedbloom.tasks import workload

_ENGINES = ("local", "flower")
_CODE = ("task", "algorithm", "model", "partition")  # settings that Python can give as objects


@dataclass(frozen=True)
class Result:
    state_dict: dict[str, torch.Tensor]  # the final global model
    history: list[Row]  # the rows of metrics.csv; a value that was not measured is None
    folder: Path


def simulate(
    *, engine: str = "local", ray_address: str = "", progress: bool = True, **settings: Any
) -> Result:
    """Run one experiment. The other keywords are the settings, with underscores.

    `task`, `algorithm`, `model` and `partition` may be objects. `resume` continues a run folder.
    """
    chosen = Engine(engine, ray_address)
    with closing(Display()) as display, opened(settings) as folder:
        chosen.run(folder, display if progress else lambda _: None)
    state = torch.load(folder.path / "model.pt", weights_only=True)
    return Result(state, folder.history(), folder.path)


@dataclass(frozen=True)
class Engine:
    name: str
    ray_address: str = ""  # of a cluster's head

    def __post_init__(self) -> None:
        if self.name not in _ENGINES:
            raise SettingsError(f"engine cannot be {self.name!r}. {nearest(self.name, _ENGINES)}")
        if self.name == "flower" or self.ray_address:
            flower.check_installed()
        if self.ray_address:
            cluster.check_address(self.ray_address)

    def run(self, folder: RunFolder, listener: Listener) -> None:
        try:
            if self.name == "local" and not self.ray_address:
                experiment.run(
                    folder, LocalGrid(client_app, folder.settings().nodes(workers=1)), listener
                )
            else:
                workload.unload()
                flower.run(folder, listener, self.ray_address)
        except (KeyboardInterrupt, FedbloomError) as error:
            if not isinstance(error, DivergedError | SettingsError):
                error.add_note(f"Continue with: {folder.resume_command}")
            raise


def check(values: Mapping[str, Any]) -> None:
    """Raise what a new run with these settings would raise before round 1."""
    try:
        with seeds.globals_kept():
            tried(Settings.parse(values))
    finally:
        workload.unload()


@contextmanager
def opened(values: Mapping[str, Any]) -> Iterator[RunFolder]:
    """The checked run folder for these settings, ready for an `Engine`."""
    named = {key: value for key, value in values.items() if value is not None}
    for key in _CODE:
        if not isinstance(thing := named.get(key, ""), str | os.PathLike):
            named[key] = references.name_of(thing)
            references.GIVEN[named[key]] = thing
    try:
        with (
            seeds.globals_kept(),
            prepared(anchored(named, Path.cwd()), Path.cwd() / "runs") as folder,
        ):
            yield folder
    finally:
        references.GIVEN.clear()
        workload.unload()
