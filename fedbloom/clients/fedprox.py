"""FedProx's client half (Li et al., MLSys 2020)."""

import torch

from fedbloom.clients.rule import LocalRule


class ProximalTerm(LocalRule):
    """g <- g + mu (y - x), the gradient of mu/2 |y - x|^2."""

    name = "fedprox"

    def begin(self) -> None:
        self.mu = float(self.config.get("proximal-mu", self.config.get("proximal_mu")))
        self.x = [y.detach().clone() for y in self.parameters]

    def before_step(self) -> None:
        if self.mu:
            drift = torch._foreach_sub(self.parameters, self.x)
            torch._foreach_add_(self.gradients(), drift, alpha=self.mu)
