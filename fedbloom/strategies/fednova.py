"""FedNova's server half. The client half is `fedbloom.clients.fednova`."""

from fedbloom.core.wire import Vector
from fedbloom.strategies.fedavg import FedAvg
from fedbloom.strategies.sums import Mean


class FedNova(FedAvg):
    """Normalised averaging (Wang et al., NeurIPS 2020).

        x <- x - (sum q_i a_i) * sum q_i D_i / a_i

    A client that takes more steps no longer pulls the model towards its own optimum. Clients
    divide by their work a_i themselves, so the server needs only means.
    """

    rule = "fednova"
    per_array = ("work",)

    def server_step(self, mean: Mean) -> Vector:
        return mean["work"] * mean.update
