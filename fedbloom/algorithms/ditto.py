"""Ditto (Li et al., ICML 2021)."""

from typing import Any

from fedbloom.algorithms.fedavg import FedAvg
from fedbloom.algorithms.rule import Correction, LocalRule
from fedbloom.core.algorithm import require


class Tether(LocalRule):
    """For a client's own model v: g <- g + mu (v - x)."""

    name = "Ditto"
    covers_personal = True

    def declare_correction(self) -> Correction:
        mu = self.config["mu"]
        return Correction(pull=mu, anchor=self.global_parameters() if mu else ())


class Ditto(FedAvg):
    """FedAvg, unchanged. Each sampled client also trains a model of its own."""

    twin = "Ditto"
    mu: float = 0.1

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        require(self, "mu", "0 or more")

    def instructions(self) -> dict[str, float]:
        return {"mu": self.mu}
