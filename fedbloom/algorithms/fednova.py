"""FedNova, normalised averaging (Wang et al., NeurIPS 2020)."""

from typing import ClassVar

from fedbloom.algorithms.rule import LocalRule
from fedbloom.core.algorithm import Algorithm, Mean
from fedbloom.core.wire import Vector


class NormalisedUpdate(LocalRule):
    """Sends D_i / a_i and a_i, the total weight that the optimizer gave to gradients.

    At each step b <- rho b + 1 and a <- a + eta b; with Nesterov, a <- a + eta (1 + rho b).
    For an optimizer other than SGD, rho = 0. Each parameter has its own a.
    """

    name = "fednova"
    changes_gradients = False

    def begin(self) -> None:
        self.a = [0.0] * len(self.parameters)
        self.b: dict[object, dict[int, float]] = {}  # each optimizer has its own momentum

    def before_step(self) -> None:
        import torch

        sgd, b = isinstance(self.optimizer, torch.optim.SGD), self.b.setdefault(self.optimizer, {})
        for i, group in self.stepping.items():
            rho = group["momentum"] if sgd else 0.0
            # PyTorch dampens every gradient but the first, and only under momentum.
            dampening = group["dampening"] if rho and i in b else 0.0
            b[i] = rho * b.get(i, 0.0) + 1 - dampening
            self.a[i] += float(group["lr"]) * (1 + rho * b[i] if group.get("nesterov") else b[i])

    def reply(self, update: Vector) -> dict[str, Vector]:
        divisor = self._shared.spread([a or 1 for a in self.a])  # without work nothing has moved
        return {"update": update / divisor, "work": self._shared.by_entry(self.a)}


class FedNova(Algorithm):
    """x <- x - (sum q_i a_i) * sum q_i D_i / a_i

    A client that takes more steps no longer pulls the model towards its own optimum. Clients
    divide by their work a_i themselves, so the server needs only means.
    """

    rule = "fednova"
    per_array = ("work",)
    excludes: ClassVar = {
        "dp-clip-norm": "its clients send more than one clipped update: their work too"
    }

    def server_step(self, mean: Mean) -> Vector:
        return mean["work"] * mean.update
