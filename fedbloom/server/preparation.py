"""Everything that is checked before round 1, and the run folder that follows from it."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedbloom.algorithms import strategy_for
from fedbloom.clients.rule import RULES
from fedbloom.config import anchored
from fedbloom.errors import RunFolderError, SettingsError
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import RunFolder
from fedbloom.server import privacy
from fedbloom.settings import DEFAULTS, Settings
from fedbloom.tasks import workload as workloads
from fedbloom.tasks.builtin_task import BuiltInTask
from fedbloom.tasks.trial import trial
from fedbloom.tasks.workload import Workload

# What a resumed run may change. Data and weights may move, as their checksums guard them.
_FREE = {
    *("num-server-rounds", "evaluate-every", "tensorboard", "quorum", "round-timeout"),
    *("node-timeout", "debug", "device", "threads", "out", "resume", "secure-range"),
    *("dataset", "test-data", "data-dir", "weights"),
}


@contextmanager
def prepared(given: Mapping[str, Any], parent: Path) -> Iterator[RunFolder]:
    """A folder that is ready to run, new or resumed, which this process owns meanwhile."""
    if resume := given.get("resume"):
        folder = RunFolder(Path(resume))
        folder.check_is_run()
        with folder.locked("owner"):
            # The engine of an owner that was killed may need a moment to end.
            with folder.locked("writer", patience=10):
                reopen(folder, given, tried)
            yield folder
        return
    settings = Settings.parse(anchored(DEFAULTS | dict(given), None))
    RunFolder.check_unused(settings)
    workload = tried(settings)
    folder = RunFolder.create(settings, parent)
    with folder.locked("owner"):
        describe(folder, workload)
        yield folder


def checksums(workload: Workload) -> dict[str, int]:
    return {"data": workload.survey.checksum, "model": workload.model_checksum()}


def check_unchanged(checkpoint: Checkpoint, found: Mapping[str, int], folder: RunFolder) -> None:
    for what, value in found.items():
        if checkpoint.checksums[what] != value:
            raise RunFolderError(
                f"The {what} is not what the run in {folder.path} began with. Restore it, or "
                "start a new run."
            )


def reopen(
    folder: RunFolder, given: Mapping[str, Any], load: Callable[[Settings], Workload]
) -> None:
    if given.get("out") and Path(given["out"]).resolve() != folder.path.resolve():
        raise SettingsError("A resumed run stays in its folder: do not set `out`.")
    begun = folder.checkpoint.exists() or (folder.path / "metrics.csv").exists()
    checkpoint = Checkpoint.load(folder.checkpoint) if begun else None
    saved = folder.settings()  # after the checkpoint, which tells if a newer version wrote them
    before = (Settings.parse(checkpoint.settings) if checkpoint else saved).values()
    workload = load(saved.replace(**{**given, "out": "", "resume": ""}))
    if before["dp-epsilon"] and workload.settings.num_server_rounds != before["num-server-rounds"]:
        raise SettingsError(
            f"The noise was set to spend dp-epsilon in {before['num-server-rounds']} rounds, so "
            "their number cannot change. Start a new run."
        )
    for name, value in workload.settings.values().items():
        if name not in _FREE and value != before[name]:
            raise SettingsError(
                f"{name} was {before[name]!r} and cannot become {value!r} in a resumed run, as "
                "that would change the maths. Start a new run."
            )
    if checkpoint:
        if len(checkpoint.history) > workload.settings.num_server_rounds:
            raise SettingsError(f"The run has {len(checkpoint.history)} rounds already.")
        check_unchanged(checkpoint, checksums(workload), folder)
    describe(folder, workload)


def describe(folder: RunFolder, workload: Workload) -> None:
    if isinstance(workload.task, BuiltInTask):
        # This file goes with the model, and who took part is what differential privacy hides.
        hidden = {"clients"} if workload.settings.private else None
        folder.write("data.json", workload.task.schema.model_dump_json(indent=1, exclude=hidden))
    folder.write("config.toml", workload.settings.to_toml())


def check_algorithm(settings: Settings) -> None:
    if (rule := strategy_for(settings).rule) not in RULES:
        raise SettingsError(f"algorithm: its module defines no LocalRule named {rule!r}.")
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise SettingsError("tensorboard needs the package of that name: pip install tensorboard")
    if settings.private:
        privacy.check_algorithm(strategy_for(settings))


def check_workload(workload: Workload) -> None:
    s = workload.settings
    if s.private:
        privacy.check_model(workload)
    if s.patience and not (s.evaluate_every and (s.fraction_evaluate or workload.test_data)):
        raise SettingsError("patience needs test data or fraction-evaluate, and evaluate-every.")


def tried(settings: Settings) -> Workload:
    check_algorithm(settings)
    workload = workloads.load(settings)
    check_workload(workload)
    trial(workload)
    return workload
