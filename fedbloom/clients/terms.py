"""What a rule's term of the loss is shown: a model's output with its features, and other models."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fedbloom.algorithms.rule import Step
from fedbloom.core.wire import Vector
from fedbloom.models import personal
from fedbloom.tasks.objective import Objective

# Clients that take turns with one model share its copies, whose kernels are then planned once.
_COPIES = WeakKeyDictionary[nn.Module, list[nn.Module]]()


class Frozen:
    """Makes the other models of one client's round."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._made = objective, 0

    def __call__(self, state: Mapping[str, Vector]) -> Callable[[Any], Step]:
        copies = _COPIES.setdefault(model := self._objective.model, [])
        if len(copies) == self._made:
            copies.append(copy.deepcopy(model).eval())
        personal.restore(other := copies[self._made], state)
        self._made += 1
        return partial(_step, self._objective.of(other))


@torch.no_grad()
def _step(objective: Objective, inputs: Any) -> Step:
    return Step(inputs, None, *objective.tapped(objective.inputs(inputs)))
