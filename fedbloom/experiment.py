"""An experiment: settings made ready to run, as a method and a workload."""

import importlib.util
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from fedbloom import references, sources
from fedbloom.errors import SettingsError
from fedbloom.method import method_for
from fedbloom.models import personal
from fedbloom.settings import CODE, Settings
from fedbloom.tasks import heads
from fedbloom.tasks.task import Task
from fedbloom.tasks.trial import trial
from fedbloom.tasks.workload import Workload, task_for


class Experiment:
    """Each run has its own. Its `settings` have no "auto" left."""

    def __init__(self, settings: Settings, task: Callable[[Settings], Task] = task_for) -> None:
        self.method = method_for(settings.replace(out="", resume=""))
        self.workload = Workload(task(self.method.settings))
        self.settings = self.workload.settings
        self.workload.set_personal(self.method.algorithm.personal, bool(self.method.twin))
        self.method.check(self.workload.layout)
        for optimizer in self.workload.own_optimizers:
            self.method.rule.check(optimizer)
        self.trial_loss = 0.0

    @classmethod
    def of_run(cls, settings: Settings, folder: Path | None) -> "Experiment":
        """For a simulation that has begun in `folder`, or a new one."""
        return cls(settings, partial(task_for, folder=folder))

    @classmethod
    def tried(cls, settings: Settings, folder: Path | None = None) -> "Experiment":
        """For a simulation's server: with all checked that can be before round 1."""
        check_installed(settings)
        experiment = cls.of_run(settings, folder).checked()
        experiment.trial_loss = trial(experiment.workload)
        experiment.check_head(int(experiment.workload.survey.sizes.argmax()))
        return experiment

    def check_head(self, client: int) -> None:
        features = self.method.rule.needs_features
        if features or "head" in personal.words(self.method.algorithm.personal):
            heads.check(self.workload, client, features)

    def checked(self) -> "Experiment":
        s = self.settings
        self.method.check_federation(self.workload)
        if s.patience and not s.evaluate_every:
            raise SettingsError("patience needs evaluate-every.")
        if s.validation_share:
            self._check_validation()
        elif s.patience and not (s.fraction_evaluate or self.workload.test_data):
            raise SettingsError("patience needs validation examples, but validation is 0.")
        return self

    def _check_validation(self) -> None:
        s, workload = self.settings, self.workload
        needs = f"{'patience' if s.patience else 'A choice'} needs validation examples"
        if s.private and workload.at_server[True] is None:
            raise SettingsError(f"{needs}, which under differential privacy come from test data.")
        if not s.private and (workload.scored_sizes(True) > 0).sum() <= s.secure_aggregation:
            raise SettingsError(
                f"{needs}, and too few clients can spare any: each keeps one to train on, and a "
                "site tells no score of fewer than min-examples. Raise validation, or set it to 0."
            )

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Of all that a run depends on besides its settings."""
        s, workload = self.settings, self.workload
        own = [name for name in CODE if ":" in getattr(s, name)]
        things = [references.find(s, name) for name in own]
        things += [getattr(thing, "func", thing) for thing in things]  # it may be a `partial`
        modules = [getattr(s, name).partition(":")[0] for name in own]
        code = sources.checksums(modules, [*things, self.method.rule, *workload.model.modules()])
        return workload.checksums() | code


def check_installed(settings: Settings) -> None:
    """On the server's machine."""
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise SettingsError("tensorboard needs the package of that name: pip install tensorboard")
