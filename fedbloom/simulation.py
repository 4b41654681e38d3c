"""`simulate`: one experiment, start to finish."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedbloom.config import anchored
from fedbloom.engines import cluster, flower
from fedbloom.engines.local import LocalGrid
from fedbloom.errors import DivergedError, FedbloomError, SettingsError, nearest
from fedbloom.experiment import Experiment
from fedbloom.isolation import isolated
from fedbloom.node.app import Node
from fedbloom.runs.folder import Row, RunFolder
from fedbloom.runs.progress import Display, Listener
from fedbloom.server import rounds
from fedbloom.server.preparation import prepared

_ENGINES = ("local", "flower")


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
    with closing(Display()) as display, opened(settings) as (folder, experiment):
        chosen.run(folder, experiment, display if progress else lambda _: None)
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

    def run(self, folder: RunFolder, experiment: Experiment, listener: Listener) -> None:
        try:
            if self.name == "local" and not self.ray_address:
                grid = LocalGrid(Node(experiment).app, experiment.settings.nodes(workers=1))
                rounds.simulated(folder, experiment, grid, listener)
            else:
                del experiment.workload  # the engine's processes load their own
                flower.run(folder, experiment, listener, self.ray_address)
        except (KeyboardInterrupt, FedbloomError) as error:
            if folder.checkpoint.exists() and not isinstance(error, DivergedError | SettingsError):
                error.add_note(f"Continue with: {folder.resume_command}")
            raise


@contextmanager
def opened(values: Mapping[str, Any]) -> Iterator[tuple[RunFolder, Experiment]]:
    """The checked run folder for these settings, ready for an `Engine`."""
    given = anchored({key: value for key, value in values.items() if value is not None}, Path.cwd())
    with isolated(), prepared(given, Path.cwd() / "runs") as run:
        yield run
