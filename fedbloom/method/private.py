"""The methods under differential privacy: for a client, and for an example."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np

from fedbloom.clients import TorchClient
from fedbloom.core.layout import Layout
from fedbloom.core.reducers import Sum
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError
from fedbloom.method.plain import Method, Row
from fedbloom.privacy import accounting, dpsgd, noise
from fedbloom.privacy.accounting import Steps
from fedbloom.privacy.dpsgd import PrivateClient
from fedbloom.settings import Settings
from fedbloom.tasks.workload import Workload

_EXACT_CLIENTS, _GRID = 50, 1.1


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
