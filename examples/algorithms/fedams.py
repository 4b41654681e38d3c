"""FedAMS (Wang et al., ICML 2022): an algorithm with server state.

From this folder: fedbloom run --algorithm fedams:FedAMS --algorithm-options "floor = 1e-5"
"""

import numpy as np

from fedbloom.strategies import FedAvg, Mean, Vector


class FedAMS(FedAvg):
    """As FedAdam, but it divides by the largest variance so far."""

    server_learning_rate = 0.01
    beta1, beta2, floor = 0.9, 0.99, 1e-6

    def server_step(self, mean: Mean) -> Vector:
        state, d = self.state, mean.update
        state["m"] = self.beta1 * state.get("m", 0.0) + (1 - self.beta1) * d
        state["v"] = self.beta2 * state.get("v", 0.0) + (1 - self.beta2) * d**2
        state["most"] = np.maximum(state.get("most", self.floor), state["v"])
        return state["m"] / np.sqrt(state["most"])
