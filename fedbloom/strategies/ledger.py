"""What the server remembers of each client."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field


def _fresh_version() -> int:
    # Random, so that a second attempt at a round can never be mistaken for the first.
    return 1 + secrets.randbits(52)


@dataclass
class Ledger:
    """Each client's weight, and the version of its state that counts (absent: no state yet).

    A client keeps the version that it was told to start from and the one that it made. The new
    one counts only once it is entered here, so a reply that is lost or refused changes nothing.
    """

    weights: dict[int, float] = field(default_factory=dict)
    versions: dict[int, int] = field(default_factory=dict)
    pending: int = field(default_factory=_fresh_version)  # the version that this round makes
    size: int = 0  # the most clients ever seen, whether or not they have replied

    def open_round(self, clients: int) -> None:
        self.pending = _fresh_version()
        self.size = max(self.size, clients)

    def accept(self, weights: Mapping[int, float]) -> None:
        self.weights.update(weights)
        self.versions.update(dict.fromkeys(weights, self.pending))

    @property
    def population(self) -> float:
        """The weight of all clients. One that has not reported yet is taken to be average."""
        known = len(self.weights)
        return sum(self.weights.values()) * max(self.size, known) / known
