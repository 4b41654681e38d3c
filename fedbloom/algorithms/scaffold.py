"""SCAFFOLD, stochastic controlled averaging (Karimireddy et al., ICML 2020)."""

from typing import ClassVar

from fedbloom.algorithms.rule import Correction, LocalRule
from fedbloom.core.algorithm import Algorithm, Mean
from fedbloom.core.wire import Vector


class ControlVariate(LocalRule):
    """g <- g + c - c_i at each step; then c_i <- the mean of the uncorrected gradients.

    Under plain SGD that mean is the paper's option II, c_i - c + (x - y) / (K eta). Unlike that
    formula it stays right under momentum, schedules and Adam.
    """

    name = "scaffold"

    def declare_correction(self) -> Correction:
        import torch

        wide = torch.promote_types  # a sum in 16 bits stops growing after a few hundred steps
        self.gradient_sum = [
            torch.zeros_like(y, dtype=wide(y.dtype, torch.float32)) for y in self.parameters
        ]
        shift = self.unflatten(self.received("control") - self.recall("control"))
        return Correction(shift=shift, gradient_sum=self.gradient_sum)

    def reply(self, update: Vector) -> dict[str, Vector]:
        steps = self._shared.spread([max(count, 1) for count in self.parameter_steps])
        control = self.flatten(self.gradient_sum) / steps
        return {"update": update, "control": self.remember("control", control)}


class Scaffold(Algorithm):
    """x <- x - sum q_i D_i, and c <- c + sum p_i (new c_i - old c_i).

    So c = sum p_i c_i over the whole population after every round. The sum of w_i c_i is kept
    undivided, which keeps that true when clients join late.
    """

    rule = "scaffold"
    per_value = ("control",)
    excludes: ClassVar = {
        "dp-clip-norm": "its clients send more than one clipped update: c_i's change too"
    }

    def instructions(self) -> dict[str, Vector]:
        total = self.state.get("control-sum")
        return {} if total is None else {"control": total / self.population}

    def server_step(self, mean: Mean) -> Vector:
        self.state["control-sum"] = self.state.get("control-sum", 0) + mean.weight * mean["control"]
        return mean.update

    def forget_clients(self) -> None:
        self.state.pop("control-sum", None)
