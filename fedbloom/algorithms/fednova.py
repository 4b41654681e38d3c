"""FedNova, normalised averaging (Wang et al., NeurIPS 2020)."""

from typing import ClassVar

import numpy as np

from fedbloom.algorithms.rule import LocalRule
from fedbloom.core.algorithm import Algorithm, Mean
from fedbloom.core.wire import Vector


class NormalisedUpdate(LocalRule):
    """Sends D_i / a_i and a_i, the total weight that the optimizer gave to gradients.

    At each step b <- rho b + 1 and a <- a + eta b; with Nesterov, a <- a + eta (1 + rho b).
    For an optimizer other than SGD, rho = 0. Each parameter group has its own a.
    """

    name = "fednova"

    def begin(self) -> None:
        self.a = [0.0] * len(self.optimizer.param_groups)
        self.b = [0.0] * len(self.optimizer.param_groups)

    def before_step(self) -> None:
        import torch

        for i, group in enumerate(self.optimizer.param_groups):
            rho = group["momentum"] if isinstance(self.optimizer, torch.optim.SGD) else 0.0
            # PyTorch dampens every gradient but the first, and only under momentum.
            dampening = group["dampening"] if rho and self.steps else 0.0
            self.b[i] = rho * self.b[i] + 1 - dampening
            share = 1 + rho * self.b[i] if group.get("nesterov") else self.b[i]
            self.a[i] += float(group["lr"]) * share

    def reply(self, update: Vector) -> dict[str, Vector]:
        groups, entries = self.optimizer.param_groups, self._shared.entries
        a = {id(y): self.a[i] for i, group in enumerate(groups) for y in group["params"]}
        work = np.array([a[id(y)] for y in entries])
        divisor = np.where(work == 0, 1, work).astype(update.dtype)  # a rate of 0 moved nothing
        return {"update": update / divisor.repeat([y.numel() for y in entries]), "work": work}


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
