"""Client halves for PyTorch: ready `NumPyClient`s, and `local_training` for your own loop."""

from fedbloom.clients.client import FedNovaClient, FedProxClient, ScaffoldClient, TorchClient
from fedbloom.clients.hook import local_training
from fedbloom.clients.rule import LocalRule

__all__ = [
    "FedNovaClient",
    "FedProxClient",
    "LocalRule",
    "ScaffoldClient",
    "TorchClient",
    "local_training",
]
