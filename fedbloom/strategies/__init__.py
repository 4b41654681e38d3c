"""The strategies for Flower's Message API. `fedbloom.strategies.classic` has the classic ones."""

from fedbloom.core.algorithm import Mean
from fedbloom.core.wire import Vector
from fedbloom.strategies.messages import FedAvg, FedNova, FedProx, Scaffold

__all__ = ["FedAvg", "FedNova", "FedProx", "Mean", "Scaffold", "Vector"]
