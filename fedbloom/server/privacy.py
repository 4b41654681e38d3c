"""Client-level differential privacy (McMahan et al., ICLR 2018). docs/privacy.md has the claim."""

import math
import os
from dataclasses import dataclass

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError
from fedbloom.runs.folder import Row
from fedbloom.server.quiet import quiet
from fedbloom.server.training import Training
from fedbloom.settings import Settings
from fedbloom.strategies import FedAvg
from fedbloom.tasks.workload import Workload


def check_algorithm(strategy: FedAvg) -> None:
    if strategy.rule not in ("fedavg", "fedprox") or strategy.per_value or strategy.per_array:
        raise SettingsError(
            f"Differential privacy works with fedavg and fedprox. The clients of {strategy.rule} "
            "send more than one clipped update, which the noise would not cover."
        )


def check_model(workload: Workload) -> None:
    flags = zip(workload.exchanged(), workload.trainable(), strict=True)
    if buffers := [name for name, flag in flags if flag == "0"]:
        raise SettingsError(
            f"Differential privacy cannot cover the buffer {buffers[0]}, which would escape "
            "clipping. Use GroupNorm in place of BatchNorm, or freeze the model."
        )


def uniform(count: int) -> Vector:
    """In (0, 1], from the operating system: whoever knew a seed could take the noise away."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 11) + 1) / 2**53


def gaussian(count: int) -> Vector:
    return np.asarray(np.sqrt(-2 * np.log(uniform(count))) * np.cos(2 * math.pi * uniform(count)))


class Accountant:
    def __init__(self, settings: Settings) -> None:
        import dp_accounting as dp

        def event(multiplier: float, rounds: int) -> object:
            sampled = dp.PoissonSampledDpEvent(
                settings.fraction_train, dp.GaussianDpEvent(multiplier)
            )
            return dp.SelfComposedDpEvent(sampled, rounds)

        self._delta, self._compute = settings.dp_delta, dp.rdp.compute_epsilon
        # It warns of each order that it leaves out, which keeps the bound valid.
        with quiet("absl"):
            self.multiplier: float = settings.dp_noise_multiplier or dp.calibrate_dp_mechanism(
                dp.rdp.RdpAccountant,
                lambda multiplier: event(multiplier, settings.num_server_rounds),
                settings.dp_epsilon,
                settings.dp_delta,
                dp.LowerEndpointAndGuess(0, 1),
            )
            self._round = dp.rdp.RdpAccountant().compose(event(self.multiplier, 1))

    def epsilon(self, rounds: int) -> float:
        return float(self._compute(self._round.orders, rounds * self._round.rdp, self._delta)[0])


@dataclass
class PrivateTraining(Training):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.accountant = Accountant(self.settings)
        self.note(f"The noise multiplier is {self.accountant.multiplier:.4g}.")

    def run(self, round_: int, model: list[Vector]) -> tuple[list[Vector], Row]:
        """Every round takes its noisy step: to skip a thin one would show who was in it."""
        s, strategy = self.settings, self.strategy
        cohort = self.eligible[uniform(len(self.eligible)) <= s.fraction_train].tolist()
        harvest = self.collect(round_, cohort, model, strategy.open_round(len(self.sizes), model))
        if cohort and not harvest.total.weights:
            strategy.quorum.reached(0, len(cohort), harvest.causes)  # stops a broken run
        elif cohort:
            strategy.quorum.reached(len(cohort), len(cohort), {})
        noise = gaussian(sum(array.size for array in model))
        deviation = self.accountant.multiplier * s.dp_clip_norm
        harvest.total.add({"update": noise, "buffers": np.zeros(0)}, deviation, {})
        model = strategy.advance(
            model, self.layout, harvest.total, s.fraction_train * s.num_clients
        )
        strategy.ledger.versions.clear()  # they would show who was sampled
        return model, {"epsilon": self.accountant.epsilon(round_)}
