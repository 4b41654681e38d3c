"""The strategies for Flower's Message API. `fedbloom.strategies.classic` has the classic ones."""

from fedbloom.core.algorithm import Mean
from fedbloom.core.wire import Vector
from fedbloom.strategies.messages import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedDyn,
    FedNova,
    FedProx,
    FedYogi,
    Scaffold,
)

__all__ = [
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedDyn",
    "FedNova",
    "FedProx",
    "FedYogi",
    "Mean",
    "Scaffold",
    "Vector",
]
