"""Server halves for Flower's Message API. `fedbloom.strategies.classic` has the classic ones."""

from fedbloom.core.wire import Vector
from fedbloom.strategies.fedavg import FedAvg
from fedbloom.strategies.fednova import FedNova
from fedbloom.strategies.fedprox import FedProx
from fedbloom.strategies.scaffold import Scaffold
from fedbloom.strategies.sums import Mean

__all__ = ["FedAvg", "FedNova", "FedProx", "Mean", "Scaffold", "Vector"]
