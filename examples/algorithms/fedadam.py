"""FedAdam (Reddi et al., ICLR 2021, algorithm 2): an algorithm with server state.

From this folder: fedbloom run --algorithm fedadam:FedAdam --algorithm-options "eta = 0.02"
"""

import numpy as np

from fedbloom.strategies import FedAvg, Mean, Vector


class FedAdam(FedAvg):
    """Clients are FedAvg's. The server treats their mean change as a gradient for Adam."""

    def __init__(self, eta=0.01, beta1=0.9, beta2=0.99, tau=1e-3, **kwargs):
        super().__init__(**kwargs)
        self.eta, self.beta1, self.beta2, self.tau = eta, beta1, beta2, tau

    def server_step(self, mean: Mean) -> Vector:
        m, v = self.state.get("m", 0.0), self.state.get("v", self.tau**2)
        self.state["m"] = m = self.beta1 * m + (1 - self.beta1) * mean.update
        self.state["v"] = v = self.beta2 * v + (1 - self.beta2) * mean.update**2
        return self.eta * m / (np.sqrt(v) + self.tau)
