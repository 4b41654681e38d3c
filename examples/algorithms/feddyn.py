"""FedDyn (Acar et al., ICLR 2021, algorithm 1): an algorithm with client state.

From this folder: fedbloom run --algorithm feddyn:FedDyn --algorithm-options "alpha = 0.1"
"""

from fedbloom.clients import Correction, LocalRule
from fedbloom.strategies import FedAvg, Mean, Vector


class DynamicRegulariser(LocalRule):
    """Minimises f_i(y) - <g_i, y> + alpha/2 |y - x|^2; then g_i <- g_i + alpha (x - y)."""

    name = "feddyn"

    def declare_correction(self):
        self.alpha, x = self.config["alpha"], [y.clone() for y in self.parameters]
        return Correction(pull=self.alpha, anchor=x, shift=self.unflatten(-self.recall("g")))

    def reply(self, update):
        return {"update": update, "g": self.remember("g", self.recall("g") + self.alpha * update)}


class FedDyn(FedAvg):
    """x <- mean(y_i) - h / alpha, where h is the mean of g_i over all clients."""

    rule = "feddyn"
    per_value = ("g",)

    def __init__(self, alpha=0.01, **kwargs):
        super().__init__(**kwargs)
        self.alpha = alpha

    def instructions(self):
        return {"alpha": self.alpha}

    def server_step(self, mean: Mean) -> Vector:
        self.state["g-sum"] = self.state.get("g-sum", 0.0) + mean.weight * mean["g"]
        return mean.update + self.state["g-sum"] / mean.population / self.alpha

    def forget_clients(self):
        self.state.pop("g-sum", None)
