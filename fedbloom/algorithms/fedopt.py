"""FedAvg under each adaptive server optimizer (Reddi et al., ICLR 2021)."""

from fedbloom.algorithms.fedavg import FedAvg


class FedAdam(FedAvg):
    server_optimizer = "adam"


class FedYogi(FedAvg):
    server_optimizer = "yogi"


class FedAdagrad(FedAvg):
    server_optimizer = "adagrad"
