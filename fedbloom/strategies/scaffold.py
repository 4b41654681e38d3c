"""SCAFFOLD's server half. The client half is `fedbloom.clients.scaffold`."""

from fedbloom.core.wire import Vector
from fedbloom.strategies.fedavg import FedAvg
from fedbloom.strategies.sums import Mean


class Scaffold(FedAvg):
    """Stochastic controlled averaging (Karimireddy et al., ICML 2020).

        x <- x - sum q_i D_i
        c <- c + sum p_i (new c_i - old c_i)

    so that c = sum p_i c_i over the whole population after every round. The sum of w_i c_i is
    kept undivided, which keeps that true when clients join late.
    """

    rule = "scaffold"
    per_value = ("control",)

    @property
    def control(self) -> Vector | None:
        """The server's control variate c; None while it is zero."""
        total = self.state.get("control-sum")
        return None if total is None else total / self.ledger.population

    def instructions(self) -> dict[str, Vector]:
        control = self.control
        return {} if control is None else {"control": control}

    def server_step(self, mean: Mean) -> Vector:
        self.state["control-sum"] = self.state.get("control-sum", 0) + mean.weight * mean["control"]
        return mean.update

    def forget_clients(self) -> None:
        self.state.pop("control-sum", None)
