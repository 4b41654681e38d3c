"""Takes steps out of a rule's counts when a user's loop goes back, as to its best epoch."""

from copy import copy
from typing import Any

import torch

from fedbloom.algorithms.rule import LocalRule


class Rewind:
    """A loop has gone back if it wrote the parameters, and they are as after an earlier step."""

    def __init__(self, rule: LocalRule) -> None:
        self._rule, self._versions = rule, list[int]()
        self._counts: dict[tuple[float, ...], dict[str, Any]] = {}

    def mark(self, *_: object) -> None:
        """Call after each step."""
        rule = self._rule
        self._counts[self._place()] = {name: copy(getattr(rule, name)) for name in rule.path_counts}
        self._versions = [p._version for p in rule.parameters]

    def catch_up(self) -> None:
        if self._counts and self._versions != [p._version for p in self._rule.parameters]:
            for name, value in self._counts.get(self._place(), {}).items():
                setattr(self._rule, name, copy(value))

    @torch.no_grad()
    def _place(self) -> tuple[float, ...]:
        norms = torch._foreach_norm(self._rule.parameters, dtype=torch.float64)
        return tuple(torch.stack(norms).tolist())
