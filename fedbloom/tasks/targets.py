"""What a model of the user's data is to tell: one of the classes, or a number."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedbloom.core.wire import Vector
from fedbloom.data.schema import Scale, Schema
from fedbloom.errors import SettingsError
from fedbloom.tasks.objective import Loss, cross_entropy, logits


class Target(ABC):
    loss: Loss

    def sums(self, output: Any, targets: Any) -> Mapping[str, Any]:
        """What an evaluation adds up for a batch, besides its loss and its counts by class."""
        return {}

    @abstractmethod
    def decode(self, output: Any) -> tuple[list[Any], Vector]:
        """A batch's labels, and the probability of each class."""


@dataclass
class Classes(Target):
    names: tuple[str, ...]
    loss: Loss = cross_entropy

    def decode(self, output: Any) -> tuple[list[Any], Vector]:
        probabilities = logits(output).cpu().double().softmax(1).numpy()
        return [self.names[index] for index in probabilities.argmax(1)], probabilities


def squared_error(output: Any, targets: Tensor) -> Tensor:
    return nn.functional.mse_loss(_values(output), targets.flatten())


@dataclass
class Number(Target):
    """The model gives it in deviations from the mean, and the metrics in its own units."""

    scale: Scale
    loss: Loss = squared_error

    def sums(self, output: Any, targets: Any) -> Mapping[str, Any]:
        given, true = (self.scale.std * _doubles(t) for t in (_values(output), targets.flatten()))
        errors = given - true
        return {"errors": [errors @ errors, abs(errors).sum(), true.sum(), true @ true]}

    def decode(self, output: Any) -> tuple[list[Any], Vector]:
        values = self.scale.mean + self.scale.std * _doubles(_values(output))
        return values.tolist(), np.zeros((len(values), 0))


def target_of(schema: Schema | None) -> Target:
    if schema and schema.label:
        return Number(schema.label)
    return Classes(schema.classes if schema else ())


def _values(output: Any) -> Tensor:
    values = logits(output)
    if not isinstance(values, Tensor) or values.shape[1:] not in ((), (1,)):
        given = tuple(values.shape[1:]) if isinstance(values, Tensor) else type(values).__name__
        raise SettingsError(
            f"The label is a number, so the model must give one value, not {given}."
        )
    return values.flatten().float()


def _doubles(values: Tensor) -> Vector:
    return values.detach().cpu().double().numpy()
