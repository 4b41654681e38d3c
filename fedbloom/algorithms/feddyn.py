"""FedDyn, dynamic regularisation (Acar et al., ICLR 2021)."""

from typing import Any

from fedbloom.algorithms.rule import Correction, LocalRule
from fedbloom.core.algorithm import Algorithm, Mean, require
from fedbloom.core.wire import Vector


class DynamicRegulariser(LocalRule):
    """g <- g + alpha (y - x) - g_i at each step; then g_i <- g_i + alpha D_i."""

    name = "FedDyn"

    def declare_correction(self) -> Correction:
        x, shift = [y.detach().clone() for y in self.parameters], self.unflatten(-self.recall("g"))
        return Correction(pull=self.config["alpha"], anchor=x, shift=shift)

    def reply(self, update: Vector) -> dict[str, Vector]:
        g = self.recall("g") + self.config["alpha"] * update
        return {"update": update, "g": self.remember("g", g)}


class FedDyn(Algorithm):
    """d = sum q_i D_i + h / alpha, where h = sum p_i g_i over the whole population."""

    rule = "FedDyn"
    per_value = ("g",)
    alpha: float = 0.01

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        require(self, "alpha", "above 0")

    def instructions(self) -> dict[str, float]:
        return {"alpha": self.alpha}

    def server_step(self, mean: Mean) -> Vector:
        self.state["g-sum"] = self.state.get("g-sum", 0) + mean.weight * mean["g"]
        step: Vector = mean.update + self.state["g-sum"] / (mean.population * self.alpha)
        return step

    def forget_clients(self) -> None:
        self.state.pop("g-sum", None)
