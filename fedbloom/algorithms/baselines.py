"""What federating is held against: each client alone, and all data in one place."""

from typing import ClassVar

from fedbloom.algorithms.fedavg import FedAvg

_OF_SEVERAL = ["secure-aggregation", "aggregation", "personal", "attack", "stragglers"]
_OF_SEVERAL += ["dp-clip-norm", "dp-level"]


class Local(FedAvg):
    """Each client keeps the whole model."""

    personal = "all"


class Pooled(FedAvg):
    """One client trains on everyone's examples, for as many steps as a cohort would take."""

    pooled = True
    excludes: ClassVar = dict.fromkeys(_OF_SEVERAL, "it has one client, with everyone's data")
