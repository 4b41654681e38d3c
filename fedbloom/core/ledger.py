"""What the server remembers of each client."""

from collections.abc import Collection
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
    patience: int = 5  # rounds that a client may be away
    _away: dict[int, int] = field(default_factory=dict)
    _gone: set[int] = field(default_factory=set)

    @property
    def population(self) -> float:
        """The weight of all clients. One that has not reported yet is taken to be average."""
        known = len(self.weights)
        return sum(self.weights.values()) * max(self.size, known) / max(known, 1)

    def roll_call(self, connected: Collection[int]) -> list[int]:
        """Where clients come and go: strike out those that have stayed away, and return them."""
        if back := self._gone.intersection(connected):
            self.patience *= 2  # so that clients with regular hours are not struck out for ever
            self._gone -= back
        self._away = {c: self._away.get(c, 0) + 1 for c in self.weights.keys() - connected}
        gone = [client for client, rounds in self._away.items() if rounds > self.patience]
        for client in gone:
            del self.weights[client]
        self._gone.update(gone)
        self.size = len(self.weights.keys() | connected)
        return gone
