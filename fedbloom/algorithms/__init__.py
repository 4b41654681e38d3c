"""The registry: each name stands for a `module:attr`, as a user would give it."""

ALGORITHMS = {
    "fedavg": "fedbloom.algorithms.fedavg:FedAvg",
    "fedprox": "fedbloom.algorithms.fedprox:FedProx",
    "scaffold": "fedbloom.algorithms.scaffold:Scaffold",
    "fednova": "fedbloom.algorithms.fednova:FedNova",
}
