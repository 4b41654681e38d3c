"""An experiment: settings made ready to run, as a method and a workload."""

import importlib.util
from collections.abc import Callable
from functools import cached_property

from fedbloom import references, sources
from fedbloom.errors import SettingsError
from fedbloom.method import method_for
from fedbloom.settings import CODE, Settings
from fedbloom.tasks.task import Task
from fedbloom.tasks.trial import trial
from fedbloom.tasks.workload import Workload, task_for


class Experiment:
    """Each run has its own. Its `settings` have no "auto" left."""

    def __init__(self, settings: Settings, task: Callable[[Settings], Task] = task_for) -> None:
        self.method = method_for(settings.replace(out="", resume=""))
        self.workload = Workload(task(self.method.settings))
        self.settings = self.workload.settings
        self.method.check(self.workload.layout)
        self.trial_loss = 0.0

    @classmethod
    def tried(cls, settings: Settings) -> "Experiment":
        """For a simulation's server: with all checked that can be before round 1."""
        experiment = cls(settings).checked()
        experiment.trial_loss = trial(experiment.workload)
        return experiment

    def checked(self) -> "Experiment":
        s = self.settings
        if s.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise SettingsError("tensorboard needs its package: pip install tensorboard")
            scored = (
                s.patience and s.evaluate_every and (s.fraction_evaluate or self.workload.test_data)
            )
            if s.patience and not scored:
                raise SettingsError(
                    "patience needs evaluate-every, and test data or fraction-evaluate."
                )
        return self

    @cached_property
    def checksums(self) -> dict[str, int]:
        """Of all that a run depends on besides its settings."""
        found = {"data": self.workload.survey.checksum, "model": self.workload.model_checksum()}
        for name in (name for name in CODE if ":" in getattr(self.settings, name)):
            thing = references.find(self.settings, name)
            things = [thing, getattr(thing, "func", thing)]  # it may be a `partial`
            things += [self.method.rule] if name == "algorithm" else []
            things += {*map(type, self.workload.model.modules())} if name == "model" else []
            module = getattr(self.settings, name).partition(":")[0]
            found[f"code of the {name}"] = sources.checksum(module, things)
        return found
