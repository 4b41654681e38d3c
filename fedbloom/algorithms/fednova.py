"""FedNova, normalised averaging (Wang et al., NeurIPS 2020)."""

from typing import Any, ClassVar

from fedbloom.algorithms.rule import LocalRule
from fedbloom.core.algorithm import Algorithm, Mean
from fedbloom.core.wire import Vector


class NormalisedUpdate(LocalRule):
    """Sends D_i / a_i and a_i, the total weight that the optimizer gave to gradients.

    At each step b <- rho b + 1 and a <- a + eta b; with Nesterov, a <- a + eta (1 + rho b).
    For an optimizer other than SGD, rho = 0. A parameter's a counts the steps that trained it.
    """

    name = "fednova"
    only_counts = True
    path_counts = ("a",)

    def begin(self) -> None:
        self.a: dict[int, float] = {}  # by the id of a parameter, or of a group for all its steps
        self.b: dict[tuple[Any, int], float] = {}  # each optimizer has its own momentum

    def before_step(self) -> None:
        import torch

        optimizer, a, b = self.optimizer, self.a, self.b
        trained = [(self.parameters[i], group) for i, group in self.stepping.items()]
        for y, group in [*trained, *((group, group) for group in optimizer.param_groups)]:
            key = optimizer, id(y)
            rho = group["momentum"] if isinstance(optimizer, torch.optim.SGD) else 0.0
            # PyTorch dampens every gradient but the first, and only under momentum.
            dampening = group["dampening"] if rho and key in b else 0.0
            b[key] = rho * b.get(key, 0.0) + 1 - dampening
            share = 1 + rho * b[key] if group.get("nesterov") else b[key]
            a[id(y)] = a.get(id(y), 0.0) + float(group["lr"]) * share

    def reply(self, update: Vector) -> dict[str, Vector]:
        # What it never trained had a gradient of zero throughout. No work at all would shrink the
        # step that other clients give it.
        optimizers = dict.fromkeys(optimizer for optimizer, _ in self.b)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        idle = {id(y): self.a.get(id(group), 0.0) for group in groups for y in group["params"]}
        known, most = idle | self.a, max(self.a.values())
        work = [known.get(id(y), most) for y in self.parameters]
        divisor = self._shared.spread([a or 1 for a in work])  # a rate of 0 moved nothing
        return {"update": update / divisor, "work": self._shared.by_entry(work)}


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
