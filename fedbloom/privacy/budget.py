"""A site's own account of the privacy that it has spent, over all runs."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fedbloom import files
from fedbloom.errors import RefusalError
from fedbloom.privacy import accounting
from fedbloom.privacy.accounting import Steps


@dataclass(frozen=True)
class Budget:
    path: Path
    epsilon: float  # 0 is no limit
    delta: float

    @classmethod
    def of(cls, state: Path, epsilon: float, delta: float) -> "Budget":
        return cls(state / "privacy.json", epsilon, delta)

    def spent(self, *more: Steps) -> float:
        return accounting.epsilon(self._entries(*more), self.delta)

    def check(self, steps: Steps) -> None:
        if self.epsilon and self.spent(steps) > self.epsilon:
            raise RefusalError(
                f"This site has spent epsilon {self.spent():.3g} of its dp-budget of "
                f"{self.epsilon:g}, and another round would go beyond it."
            )

    def charge(self, steps: Steps) -> None:
        """Before the work, so that it counts even if its reply is lost or the site is killed."""
        self.check(steps)
        entries = [entry._asdict() for entry in self._entries(steps)]
        files.write(self.path, json.dumps(entries, indent=1))

    def _entries(self, *more: Steps) -> list[Steps]:
        with files.reading(self.path, "Restore it: without it, nobody knows what has been spent."):
            stored = json.loads(self.path.read_bytes()) if self.path.exists() else []
            entries = [Steps(**entry) for entry in stored]
        times = Counter[tuple[float, float]]()
        for rate, multiplier, count in (*entries, *more):
            times[rate, multiplier] += count
        return [Steps(*kind, count) for kind, count in times.items()]
