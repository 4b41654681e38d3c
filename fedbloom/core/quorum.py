"""Decides whether a round counts, and when to give up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fedbloom.core.replies import NO_EXAMPLES, NOT_FINITE
from fedbloom.errors import DivergedError, FedbloomError, QuorumError

PATIENCE = 3


@dataclass
class Quorum:
    share: float  # of the cohort; one client is always needed
    misses: int = 0  # rounds in a row without a quorum
    failure: FedbloomError | None = None  # what to raise if the run ends here

    def needed(self, cohort: int) -> int:
        return max(1, math.ceil(round(self.share * cohort, 9)))

    def reached(
        self, accepted: int, cohort: int, causes: Mapping[int, str], least: int = 1
    ) -> bool:
        """Count one round. Raises on the third in a row that falls short."""
        if accepted >= (needed := max(least, self.needed(cohort))):
            self.misses, self.failure = 0, None
            return True
        self.misses += 1
        if not accepted and set(causes.values()) == {NO_EXAMPLES}:
            raise QuorumError("Every client reported 0 examples, so there is nothing to average.")
        if set(causes.values()) == {NOT_FINITE} and accepted < self.needed(cohort):
            self.failure = DivergedError("The run diverged: clients' updates hold NaN or infinity.")
        else:
            examples = {cause: client for client, cause in reversed(list(causes.items()))}
            told = "".join(
                f" Client {c}: {cause.rstrip('.')}." for cause, c in list(examples.items())[:3]
            )
            self.failure = QuorumError(
                f"{self.misses} round(s) in a row had too few usable replies: {accepted} of "
                f"{cohort} in the last, where {needed} are needed.{told}"
            )
        if self.misses >= PATIENCE:
            raise self.failure
        return False
