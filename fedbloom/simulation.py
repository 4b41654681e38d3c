"""`simulate`: one experiment, start to finish."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from fedbloom.config import anchored
from fedbloom.engines import cluster, flower, machine
from fedbloom.engines.cores import Cores
from fedbloom.errors import DivergedError, FedbloomError, SettingsError, nearest
from fedbloom.experiment import Experiment
from fedbloom.isolation import isolated
from fedbloom.runs.folder import Row, RunFolder
from fedbloom.runs.progress import Listener, OnRound, following, headline
from fedbloom.server import rounds
from fedbloom.server.preparation import prepared
from fedbloom.settings import Settings

_ENGINES = ("local", "flower")


@dataclass(frozen=True, repr=False)
class Result:
    state_dict: dict[str, torch.Tensor]  # the final global model
    history: list[Row]  # the rows of metrics.csv; a value that was not measured is None
    folder: Path

    def __repr__(self) -> str:
        scores = headline(self.history[-1], whole=True)
        return f"<Result of {len(self.history)} rounds: {scores}, in {str(self.folder)!r}>"

    def _repr_html_(self) -> str:
        from fedbloom.reports import page, run
        from fedbloom.runs import curves

        pictures = page.pictures_html(curves.pictures(curves.of_run(self.history)))
        where = page.paragraphs_html([f"Run folder: {self.folder}"])
        return run.score_table(self.history[-1]).html() + pictures + where


def simulate(
    *,
    engine: str = "local",
    workers: int = 0,
    ray_address: str = "",
    progress: bool = True,
    on_round: OnRound | None = None,
    **settings: Any,
) -> Result:
    """Run one experiment. The other keywords are the settings, with underscores.

    `task`, `algorithm`, `model` and `partition` may be objects. `resume` continues a run folder.
    At most `workers` processes train; 0 is one for each core.
    `on_round` gets each new row of metrics.csv, without the values that were not measured.
    """
    chosen = Engine(engine, ray_address, workers)
    with following(progress, on_round) as listener, opened(settings) as (folder, experiment):
        chosen.run(folder, experiment, listener)
    state = torch.load(folder.path / "model.pt", weights_only=True)
    return Result(state, folder.history(), folder.path)


@dataclass(frozen=True)
class Engine:
    name: str
    ray_address: str = ""  # of a cluster's head
    workers: int = 0  # processes that train, at most

    def __post_init__(self) -> None:
        if self.name not in _ENGINES:
            raise SettingsError(f"engine cannot be {self.name!r}. {nearest(self.name, _ENGINES)}")
        if not isinstance(self.workers, Integral) or self.workers < 0:
            raise SettingsError(f"workers cannot be {self.workers!r}. Give a count, or 0 for all.")
        if self.name == "flower" or self.ray_address:
            flower.check_installed()
        if self.ray_address:
            cluster.check_address(self.ray_address)

    @property
    def local(self) -> bool:
        return self.name == "local" and not self.ray_address

    def processes(self, settings: Settings) -> int:
        """How many may train at once on the local engine."""
        if not self.local or settings.debug or torch.device(settings.device).type != "cpu":
            return 1
        return self.workers or max(1, machine.cores() // settings.threads)

    def run(self, folder: RunFolder, experiment: Experiment, listener: Listener) -> None:
        try:
            if self.local:
                self._run_here(folder, experiment, listener)
            else:
                del experiment.workload  # the engine's processes load their own
                flower.run(folder, experiment, listener, self.ray_address, self.workers)
        except (KeyboardInterrupt, FedbloomError) as error:
            if folder.checkpoint.exists() and not isinstance(error, DivergedError | SettingsError):
                error.add_note(f"Continue with: {folder.resume_command}")
            raise

    def _run_here(self, folder: RunFolder, experiment: Experiment, listener: Listener) -> None:
        nodes = Cores(experiment, folder.path, self.processes(experiment.settings), listener)
        with closing(nodes.pool):
            rounds.simulated(folder, experiment, nodes, listener)


@contextmanager
def opened(values: Mapping[str, Any]) -> Iterator[tuple[RunFolder, Experiment]]:
    """The checked run folder for these settings, ready for an `Engine`."""
    given = anchored({key: value for key, value in values.items() if value is not None}, Path.cwd())
    with isolated(), prepared(given, Path.cwd() / "runs") as run:
        yield run
