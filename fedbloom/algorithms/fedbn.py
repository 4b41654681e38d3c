"""FedBN (Li et al., ICLR 2021)."""

from fedbloom.algorithms.fedavg import FedAvg


class FedBN(FedAvg):
    """Each client keeps its normalisation layers, with their statistics."""

    personal = "norm"
