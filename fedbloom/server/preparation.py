"""Makes a run folder ready, new or resumed, after all that can be checked before round 1."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedbloom.config import anchored, to_toml
from fedbloom.errors import RunFolderError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import DEFAULTS, Settings

# What a resumed run may change. Data and weights may move, as their checksums guard them.
_FREE = {
    *("num-server-rounds", "evaluate-every", "tensorboard", "quorum", "round-timeout"),
    *("node-timeout", "debug", "device", "threads", "kernels", "out", "resume", "secure-range"),
    *("dataset", "test-data", "data-dir", "weights"),
}


@contextmanager
def prepared(given: Mapping[str, Any], parent: Path) -> Iterator[tuple[RunFolder, Experiment]]:
    """This process owns the folder meanwhile."""
    if resume := given.get("resume"):
        folder = RunFolder(Path(resume))
        folder.check_is_run()
        with folder.locked("owner"):
            # The engine of an owner that was killed may need a moment to end.
            with folder.locked("writer", patience=10):
                experiment = reopen(folder, given, Experiment.tried)
            yield folder, experiment
        return
    settings = Settings.parse(anchored(DEFAULTS | dict(given), None))
    RunFolder.check_unused(settings)
    experiment = Experiment.tried(settings)
    to_toml(experiment.settings, Path(settings.out or parent))  # it may fail, so before the folder
    folder = RunFolder.create(settings, parent)
    with folder.locked("owner"):
        RunFolder.check_unused(settings)  # of two runs that start at once, only one gets it
        begin(folder, experiment)
        yield folder, experiment


def begin(folder: RunFolder, experiment: Experiment) -> None:
    _describe(folder, experiment)
    model = experiment.workload.exchanged()
    Checkpoint(experiment.settings.values(), experiment.checksums, model).save(folder.checkpoint)


def reopen(
    folder: RunFolder, given: Mapping[str, Any], load: Callable[[Settings, Path | None], Experiment]
) -> Experiment:
    if given.get("out") and Path(given["out"]).resolve() != folder.path.resolve():
        raise SettingsError("A resumed run stays in its folder: do not set `out`.")
    ended = None if folder.checkpoint.exists() else folder.summary()  # its checkpoint may go
    begun = folder.checkpoint.exists() or (folder.path / "metrics.csv").exists()
    checkpoint = Checkpoint.load(folder.checkpoint) if begun and not ended else None
    saved = folder.settings()  # after the checkpoint, which tells if a newer version wrote them
    trained = ended or (checkpoint and checkpoint.history)
    if given.get("validation") == "auto" and saved.patience:  # a run keeps its split
        given = {**given, "validation": saved.validation}
    experiment = load(saved.replace(**given), folder.path if trained else None)
    before = Settings.stored(checkpoint.settings) if checkpoint else saved
    _check_settings(before, experiment.settings)
    if ended:
        check_unchanged(ended.get("checksums", {}), experiment.checksums, folder)
        if experiment.settings.num_server_rounds != saved.num_server_rounds:
            raise RunFolderError(f"{folder.checkpoint} is missing, so the run cannot be extended.")
    elif checkpoint and checkpoint.history:
        if len(checkpoint.history) > experiment.settings.num_server_rounds:
            raise SettingsError(f"The run has {len(checkpoint.history)} rounds already.")
        check_unchanged(checkpoint.checksums, experiment.checksums, folder)
        _describe(folder, experiment)
        if checkpoint.checksums != experiment.checksums:  # an older release knew fewer
            checkpoint.checksums = experiment.checksums
            checkpoint.save(folder.checkpoint)
    else:
        begin(folder, experiment)
    return experiment


def check_unchanged(stored: Mapping[str, int], found: Mapping[str, int], folder: RunFolder) -> None:
    for what, value in sorted(found.items()):
        if stored.get(what, value) != value:
            raise RunFolderError(
                f"The {what} is not what the run in {folder.path} began with. Restore it, or "
                "start anew: choose another `out`, or delete that folder."
            )


def _check_settings(before: Settings, now: Settings) -> None:
    if before.dp_epsilon and now.num_server_rounds != before.num_server_rounds:
        raise SettingsError(
            f"The noise was set to spend dp-epsilon in {before.num_server_rounds} rounds, so "
            "their number cannot change. Start a new run."
        )
    then, asked = (s.values() | {"validation": s.validation_share} for s in (before, now))
    for (name, old), new in zip(then.items(), asked.values(), strict=True):
        if name not in _FREE and new != old:
            raise SettingsError(
                f"{name} was {old!r} and cannot become {new!r} in a resumed run, as that would "
                "change the maths. Start a new run."
            )


def _describe(folder: RunFolder, experiment: Experiment) -> None:
    folder.write("config.toml", to_toml(experiment.settings, folder.path))  # now it is a run
    if schema := experiment.workload.task.data_schema:
        # This file goes with the model, and who took part is what differential privacy hides.
        hidden = {"clients"} if experiment.settings.private else None
        folder.write("data.json", schema.model_dump_json(indent=1, exclude=hidden))
