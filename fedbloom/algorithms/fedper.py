"""FedPer (Arivazhagan et al., 2019)."""

from fedbloom.algorithms.fedavg import FedAvg


class FedPer(FedAvg):
    """Each client keeps the head."""

    personal = "head"
