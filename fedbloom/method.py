"""A method: the parts that a run's rounds are made of, chosen by its settings in this one place."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cached_property, partial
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
from fedbloom.privacy import accounting, dpsgd, noise
from fedbloom.privacy.accounting import Steps
from fedbloom.privacy.dpsgd import PrivateClient
from fedbloom.settings import SITES, Settings, by_name, cohort_size
from fedbloom.tasks.workload import Workload

Row: TypeAlias = dict[str, Any]
_EXACT_CLIENTS, _GRID = 50, 1.1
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
    def multiplier(self) -> float:  # type: ignore[override]
        return self.settings.dp_noise_multiplier or accounting.multiplier_for(*self._budget)

    @property
    def _budget(self) -> tuple[float, float, float, int]:
        s = self.settings
        return s.dp_epsilon, s.dp_delta, s.fraction_train, s.num_server_rounds

    def kept(self, stored: Mapping[str, Vector], begun: bool) -> dict[str, Vector]:
        if begun and self.settings.dp_epsilon:
            then = stored.get("noise-multiplier") or accounting.multiplier_of_release_0_1(
                *self._budget
            )
            self.multiplier = float(then)
        return {"noise-multiplier": np.array(self.multiplier)}

    def check(self, layout: Layout) -> None:
        noise.check_layout(layout)

    def cohort(self, eligible: Vector, round_: int) -> list[int]:
        return noise.poisson_sample(self.settings.fraction_train, eligible)

    def reducer(self, population: int, values: int) -> Sum:
        deviation = self.multiplier * self.settings.dp_clip_norm
        return noise.NoisySum(deviation, self.settings.fraction_train * population, values)

    def remarks(self) -> list[str]:
        return [*super().remarks(), f"The noise multiplier is {self.multiplier:.4g}."]

    def published(self, round_: int, row: Row, patients: Callable[[], Vector]) -> Row:
        spent = Steps(self.settings.fraction_train, self.multiplier, round_)
        return {"epsilon": accounting.epsilon([spent], self.settings.dp_delta)}


class ExampleMethod(Method):
    """Under differential privacy for each example: every client trains by DP-SGD."""

    def __init__(self, settings: Settings) -> None:
        # Each gradient is clipped already, and a bound on their sum would mostly cut the noise.
        auto = settings.max_grad_norm == "auto"
        super().__init__(settings.replace(max_grad_norm=0) if auto else settings)

    def check(self, layout: Layout) -> None:
        noise.check_layout(layout)
        if not importlib.util.find_spec("opacus"):
            raise SettingsError('dp-level example needs Opacus. In fedbloom: pip install ".[dp]"')

    def client(self, workload: Workload, client: int) -> Callable[..., TorchClient]:
        patients = workload.patients(client).trained
        steps = self.private_steps(int(patients.max(initial=0)) + 1)
        return partial(
            PrivateClient, patients=patients, steps=steps, bound=self.settings.dp_clip_norm
        )

    def private_steps(self, patients: int) -> Steps:
        s = self.settings
        rate, times = dpsgd.schedule(patients, s.batch_size, s.local_epochs)
        if s.dp_noise_multiplier:
            return Steps(rate, s.dp_noise_multiplier, times)
        most_rate, _, most_times = self._at_most(Steps(rate, 0, times))
        whole = most_times * s.num_server_rounds
        return Steps(
            rate, accounting.multiplier_for(s.dp_epsilon, s.dp_delta, most_rate, whole), times
        )

    def published(self, round_: int, row: Row, patients: Callable[[], Vector]) -> Row:
        """The epsilon of the client that has spent most, if each has trained in every round."""
        sizes = np.unique(patients()).tolist()
        kinds = {self._at_most(self.private_steps(size)) for size in sizes if size > 0}
        spent = [steps._replace(times=round_ * steps.times) for steps in kinds]
        most = max(accounting.epsilon([steps], self.settings.dp_delta) for steps in spent)
        return {name: value for name, value in row.items() if name != "train-loss"} | {
            "epsilon": most
        }

    def _at_most(self, steps: Steps) -> Steps:
        """The accountant is slow, so among many clients those of about one size count as one."""
        if self.settings.num_clients <= _EXACT_CLIENTS:
            return steps
        rate, times = (_GRID ** math.ceil(math.log(x, _GRID)) for x in (steps.rate, steps.times))
        return Steps(min(1.0, rate), steps.multiplier, math.ceil(times))


def eligible_of(workload: Workload) -> Vector:
    """The clients that have something to train on."""
    return np.flatnonzero(workload.train_sizes())


def _check_spelling(kind: type, hooks: tuple[str, ...], others: tuple[str, ...]) -> None:
    """A method that is nearly a hook, or the other half's, would never be called."""
    for name in (name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))):
        near = get_close_matches(name, hooks, cutoff=0.9)
        if name not in hooks and (near or name in others):
            raise SettingsError(f"{kind.__name__}.{name} is none of {', '.join(hooks)}.")


def method_for(settings: Settings) -> Method:
    return {"": Method, "client": PrivateMethod, "example": ExampleMethod}[settings.level](settings)
