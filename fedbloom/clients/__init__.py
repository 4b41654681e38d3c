"""Client halves for PyTorch: ready `NumPyClient`s, and `local_training` for your own loop."""

from fedbloom.algorithms.rule import Correction, LocalRule, Step
from fedbloom.clients.client import FedNovaClient, FedProxClient, ScaffoldClient, TorchClient
from fedbloom.clients.hook import load_personal, local_training

__all__ = [
    "Correction",
    "FedNovaClient",
    "FedProxClient",
    "LocalRule",
    "ScaffoldClient",
    "Step",
    "TorchClient",
    "load_personal",
    "local_training",
]
