"""Takes steps out of a rule's counts when a user's loop goes back, as to its best epoch."""

from collections.abc import Sequence
from copy import copy
from typing import Any, TypeAlias

import torch

from fedbloom.algorithms.rule import LocalRule

Place: TypeAlias = tuple[float, ...]  # the norm of each parameter, by which a model is known again


class Rewind:
    def __init__(self, rule: LocalRule) -> None:
        self._rule, self._last = rule, Place()
        self._counts: dict[Place, dict[str, Any]] = {}

    def mark(self, *_: object) -> None:
        """Call after each step."""
        self._last = _place(self._rule.parameters)
        self._counts[self._last] = self._now()

    def catch_up(self, parameters: Sequence[torch.Tensor]) -> None:
        """The loop may have written them since: to go back, or as a constraint does."""
        if self._last and (place := _place(parameters)) != self._last:
            for name, value in self._counts.setdefault(place, self._now()).items():
                setattr(self._rule, name, copy(value))

    def _now(self) -> dict[str, Any]:
        return {name: copy(getattr(self._rule, name)) for name in self._rule.path_counts}


@torch.no_grad()
def _place(parameters: Sequence[torch.Tensor]) -> Place:
    return tuple(norm.item() for norm in torch._foreach_norm([*parameters], dtype=torch.float64))
