"""FedProx (Li et al., MLSys 2020)."""

from typing import Any

from fedbloom.algorithms.rule import Correction, LocalRule
from fedbloom.core.algorithm import Algorithm, require


class ProximalTerm(LocalRule):
    """g <- g + mu (y - x), the gradient of mu/2 |y - x|^2."""

    name = "fedprox"
    stateless = True

    def declare_correction(self) -> Correction:
        mu = float(self.config.get("proximal-mu", self.config.get("proximal_mu")))
        return Correction(pull=mu, anchor=[y.detach().clone() for y in self.parameters if mu])


class FedProx(Algorithm):
    """The server only averages, and tells the clients mu."""

    rule = "fedprox"
    proximal_mu: float = 0.01

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        require(self, "proximal_mu", "0 or more")

    def instructions(self) -> dict[str, float]:
        return {"proximal-mu": self.proximal_mu}
