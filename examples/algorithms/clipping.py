"""Centred clipping (Karimireddy et al., ICML 2021): an algorithm over all updates.

From this folder: fedbloom run --algorithm clipping:CentredClipping
"""

import numpy as np

from fedbloom.strategies import FedAvg, Vector


class CentredClipping(FedAvg):
    radius = 1.0

    def combine_updates(self, updates: Vector, weights: Vector) -> Vector:
        offsets = updates - (centre := self.state.get("centre", 0.0))
        lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
        self.state["centre"] = centre + (offsets / np.maximum(1, lengths / self.radius)).mean(0)
        return self.state["centre"]
