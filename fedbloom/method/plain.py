"""A method without differential privacy, and what every method refuses."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypeAlias

import numpy as np
import psutil

from fedbloom import choice, seeds
from fedbloom.algorithms import ALGORITHMS
from fedbloom.algorithms.rule import RULE_HOOKS, rule_named
from fedbloom.clients import TorchClient
from fedbloom.clients.flipping import flip_for
from fedbloom.core import cohorts
from fedbloom.core.algorithm import HOOKS, Algorithm, overrides
from fedbloom.core.layout import Layout, Role
from fedbloom.core.reducers import Sum, reducer_for
from fedbloom.core.replies import Stage
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError
from fedbloom.privacy.accounting import Steps
from fedbloom.settings import SITES, Settings, by_name, cohort_size
from fedbloom.tasks.workload import Workload

Row: TypeAlias = dict[str, Any]
_PRIVACY = ("dp-clip-norm", "dp-level")
_OF_THE_SERVER = ("server-optimizer", "server-learning-rate", "server-momentum", "weighting")
_WITH_OWN_MODELS = {
    **dict.fromkeys(_PRIVACY, "the scores of clients' own models would be told without noise"),
    "patience": "clients keep only the latest of their own models, and not the best",
}
_WITH_A_TERM = {"dp-level": "its term of the loss is no part of the gradients that are clipped"}
_WITH_AN_ATTACK = dict.fromkeys(
    ("secure-aggregation", *_PRIVACY), "it is simulated on each client's own reply"
)


class Method:
    multiplier = 0.0  # of the noise on a round's sum

    def __init__(self, settings: Settings) -> None:
        self.algorithm, self.settings = choice.algorithm_for(settings)
        self.rule = rule_named(self.algorithm.rule, type(self.algorithm))
        self.stages: list[Stage] = []  # on each client's reply, before its node adds it up
        _check_spelling(type(self.algorithm), HOOKS, RULE_HOOKS)
        _check_spelling(self.rule, RULE_HOOKS, HOOKS)
        a = self.algorithm
        self.twin = rule_named(a.twin, type(a)) if a.twin else None
        self.personal = bool(a.twin) or a.personal != "none"  # whether clients have own models
        if a.pooled and self.settings.dataset == SITES:
            raise SettingsError(f"{settings.algorithm} needs all data in one place: simulate it.")
        self._refuse(reducer_for(a).excludes)
        self._refuse(a.excludes)
        self._refuse(_WITH_OWN_MODELS if self.personal else {})
        self._refuse({"personal": "each client has a whole model of its own"} if a.twin else {})
        self._refuse(_WITH_A_TERM if self.rule.adds_to_loss() else {})
        self._refuse(_WITH_AN_ATTACK if self.settings.attacked else {}, "An attack")

    def check(self, layout: Layout) -> None:
        """Raises if it cannot train such a model."""
        if not (layout.named(Role.SHARED) or self.rule.covers_personal):
            raise SettingsError(f"personal leaves {self.settings.algorithm} nothing to share.")

    def check_federation(self, workload: Workload) -> None:
        """On the server, raises if it cannot train with such clients."""
        s, a, reducer = self.settings, self.algorithm, reducer_for(self.algorithm)
        eligible = eligible_of(workload)
        cohort = cohort_size(s.fraction_train, len(eligible))
        if cohort < reducer.least:
            raise SettingsError(
                f"{a.aggregation} with tolerate = {a.tolerate} needs {reducer.least} clients a "
                f"round, and there are {cohort}."
            )
        if s.attacked and s.attackers >= len(eligible):
            raise SettingsError(f"attackers must be fewer than the {len(eligible)} clients.")
        if s.attack == "label-flip":
            flip_for(workload, self.attackers(eligible)[0])
        if reducer.each_client or s.attacked:
            needed = cohort * sum(array.nbytes for array in workload.exchanged().values())
            if needed > (free := psutil.virtual_memory().available):
                raise SettingsError(
                    f"The server would hold {cohort:,} updates, or {needed / 1e9:.3g} GB, and "
                    f"{free / 1e9:.3g} GB are free. Lower fraction-train, or use a smaller model."
                )

    def attackers(self, eligible: Vector) -> list[int]:
        s = self.settings
        rng = seeds.generator(s.seed, "attackers")
        return cohorts.sample(eligible, s.attackers, rng) if s.attacked else []

    def cohort(self, eligible: Vector, round_: int) -> list[int]:
        if self.algorithm.pooled:
            return [int(eligible[0])]
        size = cohort_size(self.settings.fraction_train, len(eligible))
        return cohorts.sample(eligible, size, seeds.generator(self.settings.seed, "cohort", round_))

    def reducer(self, population: int, values: int) -> Sum:
        """A new one, for that many clients and that many values in an update."""
        return reducer_for(self.algorithm)

    def remarks(self) -> list[str]:
        a, name = self.algorithm, self.settings.algorithm
        own = any(overrides(a, hook) for hook in HOOKS) or any(map(self._is_on, choice.AXES))
        idle = ":" in name and a.rule == "fedavg" and not (own or a.twin or a.pooled)
        said = [f"{name} has no rule and none of {', '.join(HOOKS)}: it runs as FedAvg."] * idle
        trusting = self.settings.tolerate > 0 and not reducer_for(a).each_client
        adaptive = a.server_optimizer != "sgd"
        if adaptive and (rate := a.server_learning_rate) >= 1:
            said.append(
                f"server-learning-rate is {rate:g}, far more than is usual for its optimizer."
            )
        if adaptive and overrides(a, "server_step") and ":" in name:
            said.append(f"{name}'s server_step is followed by {a.server_optimizer}.")
        return said + ["tolerate has no effect on the mean: set aggregation."] * trusting

    def unread(self) -> list[str]:
        """Settings whose value makes no difference to it."""
        a, names = self.algorithm, self.settings.unread()
        names += ["proximal-mu"] * (not hasattr(a, "proximal_mu"))
        if self.settings.algorithm in ALGORITHMS:  # a user's own may read any
            names += ["tolerate", "mixing"] * (a.aggregation == "mean")
            names += [*_OF_THE_SERVER] * (a.personal == "all")
            names += ["weighting"] * (a.pooled or a.aggregation != "mean")
        return names

    def client(self, workload: Workload, client: int) -> Callable[..., TorchClient]:
        return TorchClient

    def private_steps(self, patients: int) -> Steps | None:
        """What a round costs the privacy of a client's examples."""
        return None

    def kept(self, stored: Mapping[str, Vector], begun: bool) -> dict[str, Vector]:
        """What a checkpoint is to keep of it, given what a run that has `begun` has stored."""
        return {}

    def published(self, round_: int, row: Row, patients: Callable[[], Vector]) -> Row:
        """What metrics.csv may say of a round's training."""
        return row

    def _refuse(self, excludes: Mapping[str, str], what: str = "") -> None:
        for name, reason in by_name(excludes).items():
            if self._is_on(name.replace("-", "_")):
                what = what or self.settings.algorithm
                raise SettingsError(f"{what} cannot run with {name}: {reason}.")

    def _is_on(self, setting: str) -> bool:
        if setting in choice.AXES:
            return bool(getattr(self.algorithm, setting) != getattr(Algorithm, setting))
        # An algorithm sees only gradients that have the example level's noise already.
        if level := {"dp_clip_norm": "client", "dp_level": "example"}.get(setting):
            return self.settings.level == level
        return (value := getattr(self.settings, setting)) != "none" and bool(value)


def eligible_of(workload: Workload) -> Vector:
    """The clients that have something to train on."""
    return np.flatnonzero(workload.train_sizes())


def _check_spelling(kind: type, hooks: tuple[str, ...], others: tuple[str, ...]) -> None:
    """A method that is nearly a hook, or the other half's, would never be called."""
    for name in (name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))):
        near = get_close_matches(name, hooks, cutoff=0.9)
        if name not in hooks and (near or name in others):
            raise SettingsError(f"{kind.__name__}.{name} is none of {', '.join(hooks)}.")
