"""What the server remembers of each client."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass
class Ledger:
    """Each client's weight, and the version of its state that counts (absent: no state yet).

    A client keeps the version that it was told to start from and the one that it made. The new
    one counts only once it is entered here, so a reply that is lost or refused changes nothing.
    """

    weights: dict[int, float] = field(default_factory=dict)
    versions: dict[int, int] = field(default_factory=dict)
    size: int = 0  # of the population, with the clients that have not replied yet
    absences: dict[int, int] = field(default_factory=dict)  # since each client's last reply
    owns: dict[int, int] = field(default_factory=dict)  # as `versions`, but never reset
    patience: int = 10  # absences that a client is allowed

    @property
    def population(self) -> float:
        """The weight of all clients. One that has not reported yet is taken to be average."""
        known = len(self.weights)
        return sum(self.weights.values()) * max(self.size, known) / max(known, 1)

    def accept(self, weights: Mapping[int, float], version: int) -> None:
        self.weights |= weights
        self.versions |= dict.fromkeys(weights, version)
        self.owns |= dict.fromkeys(weights, version)
        if max((self.absences.pop(client, 0) for client in weights), default=0) > self.patience:
            self.patience *= 2  # so that clients with regular hours are not struck out for ever

    def miss(self, clients: Collection[int]) -> list[int]:
        """Returns those that are now struck out: their last state would bias every later round."""
        for client in clients:
            self.absences[client] = self.absences.get(client, 0) + 1
        gone = [c for c in {*clients} if c in self.versions and self.absences[c] > self.patience]
        self.weights |= dict.fromkeys(gone, 0.0)
        return gone
