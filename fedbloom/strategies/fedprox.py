"""FedProx's server half. The client half is `fedbloom.clients.fedprox`."""

import math
from typing import Any

from fedbloom.errors import SettingsError
from fedbloom.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg whose clients also minimise mu/2 |y - x|^2 (Li et al., MLSys 2020).

    Set `clients_apply_mu` if your clients read Flower's mu key and add the term themselves.
    """

    rule = "fedprox"

    def __init__(
        self, *args: Any, proximal_mu: float = 0.0, clients_apply_mu: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if not 0 <= proximal_mu < math.inf:
            raise SettingsError(f"proximal_mu must be 0 or more, not {proximal_mu}.")
        self.proximal_mu = proximal_mu
        self.serves_plain_clients = clients_apply_mu

    def instructions(self) -> dict[str, float]:
        return {"proximal-mu": self.proximal_mu}
