"""SCAFFOLD's client half (Karimireddy et al., ICML 2020)."""

import torch

from fedbloom.clients.rule import LocalRule
from fedbloom.core.wire import Vector


class ControlVariate(LocalRule):
    """g <- g + c - c_i at each step; then c_i <- the mean of the uncorrected gradients.

    Under plain SGD that mean is the paper's option II, c_i - c + (x - y) / (K eta). Unlike that
    formula it stays right under momentum, schedules and Adam.
    """

    name = "scaffold"

    def begin(self) -> None:
        self.correction = self.unflatten(self.received("control") - self.recall("control"))
        self.gradient_sum = [torch.zeros_like(y) for y in self.parameters]

    def before_step(self) -> None:
        gradients = self.gradients()
        torch._foreach_add_(self.gradient_sum, gradients)
        torch._foreach_add_(gradients, self.correction)

    def reply(self, update: Vector) -> dict[str, Vector]:
        control = self.flatten(self.gradient_sum) / self.steps
        return {"update": update, "control": self.remember("control", control)}
