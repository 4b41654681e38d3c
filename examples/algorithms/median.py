"""The median of each coordinate (Yin et al., ICML 2018): an algorithm over all updates.

From this folder: fedbloom run --algorithm median:Median
"""

import numpy as np

from fedbloom.strategies import FedAvg, Vector


class Median(FedAvg):
    def combine_updates(self, updates: Vector, weights: Vector) -> Vector:
        return np.median(updates, axis=0)
