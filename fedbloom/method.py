"""A method: the parts that a run's rounds are made of, chosen by its settings in this one place."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

from fedbloom import choice, seeds
from fedbloom.algorithms.rule import RULE_HOOKS, rule_named
from fedbloom.core import cohorts
from fedbloom.core.algorithm import HOOKS, overrides
from fedbloom.core.layout import Layout
from fedbloom.core.reducers import Sum, reducer_for
from fedbloom.core.replies import Stage
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError
from fedbloom.privacy import noise
from fedbloom.privacy.accounting import Accountant
from fedbloom.settings import Settings, by_name, cohort_size


class Method:
    def __init__(self, settings: Settings) -> None:
        self.algorithm, self.settings = choice.algorithm_for(settings)
        self.rule = rule_named(self.algorithm.rule, type(self.algorithm))
        self.stages: list[Stage] = []  # on each client's reply, before its node adds it up
        _check_spelling(type(self.algorithm), HOOKS, RULE_HOOKS)
        _check_spelling(self.rule, RULE_HOOKS, HOOKS)
        self._refuse(reducer_for(self.algorithm).excludes)
        self._refuse(self.algorithm.excludes)

    def check(self, layout: Layout) -> None:
        """Raises if it cannot train such a model."""

    def cohort(self, eligible: Vector, round_: int) -> list[int]:
        size = cohort_size(self.settings.fraction_train, len(eligible))
        return cohorts.sample(eligible, size, seeds.generator(self.settings.seed, "cohort", round_))

    def reducer(self, population: int, values: int) -> Sum:
        """A new one, for that many clients and that many values in an update."""
        return reducer_for(self.algorithm)

    def remarks(self) -> list[str]:
        a, name = self.algorithm, self.settings.algorithm
        idle = ":" in name and a.rule == "fedavg" and not any(overrides(a, hook) for hook in HOOKS)
        return [f"{name} has no rule and none of {', '.join(HOOKS)}: it runs as FedAvg."] * idle

    def published(self, round_: int, row: dict[str, Any]) -> dict[str, Any]:
        """What metrics.csv may say of a round's training."""
        return row

    def _refuse(self, excludes: Mapping[str, str]) -> None:
        for name, reason in by_name(excludes).items():
            if self.settings.values()[name]:
                raise SettingsError(f"{self.settings.algorithm} cannot run with {name}: {reason}.")


class PrivateMethod(Method):
    """Under client-level differential privacy."""

    def __init__(self, settings: Settings) -> None:
        # A client's influence must not grow with its data, whatever the algorithm says.
        super().__init__(settings.replace(weighting="uniform"))
        a = self.algorithm
        if a.per_value or a.per_array or not self.rule.stateless:
            reason = "its clients may keep state, or send more than one clipped update"
            self._refuse({"dp-clip-norm": reason})
        a.weighting = "uniform"
        self.stages.append(partial(noise.clip, settings.dp_clip_norm))

    @cached_property
    def accountant(self) -> Accountant:
        return Accountant(self.settings)

    def check(self, layout: Layout) -> None:
        noise.check_layout(layout)

    def cohort(self, eligible: Vector, round_: int) -> list[int]:
        return noise.poisson_cohort(self.settings.fraction_train, eligible)

    def reducer(self, population: int, values: int) -> Sum:
        deviation = self.accountant.multiplier * self.settings.dp_clip_norm
        return noise.NoisySum(deviation, self.settings.fraction_train * population, values)

    def remarks(self) -> list[str]:
        return [*super().remarks(), f"The noise multiplier is {self.accountant.multiplier:.4g}."]

    def published(self, round_: int, row: dict[str, Any]) -> dict[str, Any]:
        return {"epsilon": self.accountant.epsilon(round_)}


def _check_spelling(kind: type, hooks: tuple[str, ...], others: tuple[str, ...]) -> None:
    """A method that is nearly a hook, or the other half's, would never be called."""
    for name in (name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))):
        near = get_close_matches(name, hooks, cutoff=0.9)
        if name not in hooks and (near or name in others):
            raise SettingsError(f"{kind.__name__}.{name} is none of {', '.join(hooks)}.")


def method_for(settings: Settings) -> Method:
    return (PrivateMethod if settings.private else Method)(settings)
