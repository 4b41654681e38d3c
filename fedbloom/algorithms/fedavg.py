"""Federated averaging (McMahan et al., AISTATS 2017). It is what both base classes do."""

from fedbloom.algorithms.rule import LocalRule
from fedbloom.core.algorithm import Algorithm


class PlainSteps(LocalRule):
    """The optimizer's own steps."""

    name = "fedavg"
    stateless = covers_personal = True

    @classmethod
    def check(cls, optimizer: object) -> None:
        """Any will do."""


class FedAvg(Algorithm):
    """x <- x - sum q_i D_i"""

    rule = "fedavg"
