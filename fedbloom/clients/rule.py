"""The base of all client halves, which is FedAvg's."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedbloom.clients.state import StateStore
from fedbloom.clients.tensors import Trainable
from fedbloom.core import wire
from fedbloom.core.wire import Vector
from fedbloom.errors import ProtocolError

RULES: dict[str, type["LocalRule"]] = {}


class LocalRule:
    """An algorithm's client half, for one round. Override the first three methods as needed.

    A subclass becomes known by its `name`, which the server half gives as its `rule`.
    """

    name: ClassVar[str] = "fedavg"

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs a `name` of its own, for the server to ask for.")
        RULES[cls.name] = cls

    def __init__(
        self,
        trainable: Trainable,
        optimizer: torch.optim.Optimizer,
        config: Mapping[str, Any],
        store: StateStore | None,
    ) -> None:
        self.parameters = trainable.parameters  # y, which equals x in `begin`
        self.flatten, self.unflatten = trainable.flatten, trainable.unflatten
        self.trainable, self.optimizer, self.config = trainable, optimizer, config
        self.steps = 0  # optimizer steps so far
        self.weight = 0.0  # w_i, known in `reply`
        self.lost_state = False
        self._store = store
        self._new_state: dict[str, Vector] = {}

    def begin(self) -> None:
        """Called once the global model is loaded."""

    def before_step(self) -> None:
        """Called before each optimizer step, after any clipping, with autograd off."""

    def reply(self, update: Vector) -> dict[str, Vector]:
        """The vectors whose weighted means the server needs. `update` is D_i = x - y_i."""
        return {"update": update}

    def gradients(self) -> list[Tensor]:
        """The parameters' gradients, to change in place. One that took no part gets zeros."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            gradients.append(parameter.grad)
        return gradients

    def received(self, name: str) -> Vector:
        """A vector among the server's instructions; zero if it sent none."""
        data = self.config.get(wire.VECTOR + name)
        return self._or_zeros(None if data is None else wire.decode(data))

    def recall(self, name: str) -> Vector:
        """A vector of this client's state, as the server last accepted it; zero at first."""
        return self._or_zeros(self._old_state.get(name))

    def remember(self, name: str, value: Vector) -> Vector:
        """Keep `value` for the next round, and return its change, for the server to sum.

        The change is new - old, scaled so that the server's sum of w_i * value stays true
        if this client's weight has changed.
        """
        self._new_state[name] = value
        return value - self.recall(name) * (float(self._old_state.get("weight", 0)) / self.weight)

    def save_state(self) -> None:
        if self._new_state and self._store and not self.lost_state:
            state = self._old_state | self._new_state | {"weight": np.array(self.weight)}
            self._store.save(self.config[wire.STATE_TO], state, keep=self.config[wire.STATE_FROM])

    @cached_property
    def _old_state(self) -> dict[str, Vector]:
        if self._store is None:
            raise ProtocolError(f"{self.name} keeps state between rounds: pass Flower's context.")
        version = self.config[wire.STATE_FROM]
        state = self._store.load(version) if version else {}
        self.lost_state = state is None
        return state or {}

    def _or_zeros(self, vector: Vector | None) -> Vector:
        if vector is None:
            return np.zeros(self.trainable.size, self.trainable.dtype)
        if vector.shape != (self.trainable.size,):
            raise ProtocolError(
                f"This client trains {self.trainable.size} values, but {self.name}'s state has "
                f"{vector.size}. All clients must train the same parameters in every round."
            )
        return vector


RULES[LocalRule.name] = LocalRule
