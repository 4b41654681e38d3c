"""The registry: each name stands for a `module:attr`, as a user would give it."""

ALGORITHMS = {
    "fedavg": "fedbloom.algorithms.fedavg:FedAvg",
    "fedprox": "fedbloom.algorithms.fedprox:FedProx",
    "scaffold": "fedbloom.algorithms.scaffold:Scaffold",
    "fednova": "fedbloom.algorithms.fednova:FedNova",
    "fedadam": "fedbloom.algorithms.fedopt:FedAdam",
    "fedyogi": "fedbloom.algorithms.fedopt:FedYogi",
    "fedadagrad": "fedbloom.algorithms.fedopt:FedAdagrad",
    "feddyn": "fedbloom.algorithms.feddyn:FedDyn",
    "moon": "fedbloom.algorithms.moon:Moon",
    "fedbn": "fedbloom.algorithms.fedbn:FedBN",
    "fedper": "fedbloom.algorithms.fedper:FedPer",
    "ditto": "fedbloom.algorithms.ditto:Ditto",
    "local": "fedbloom.algorithms.baselines:Local",
    "pooled": "fedbloom.algorithms.baselines:Pooled",
}
