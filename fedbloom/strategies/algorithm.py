"""The server's side of a round, apart from any transport: instruct, then step."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import numpy as np

from fedbloom.core import wire
from fedbloom.core.wire import Config, Scalar, Vector
from fedbloom.errors import DivergedError, ProtocolError, SettingsError
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.ledger import Ledger
from fedbloom.strategies.sums import Mean, Sum


class Algorithm:
    """A server half. An algorithm overrides the first three methods, as far as it needs them."""

    rule: ClassVar[str] = "fedavg"  # the name of the client half
    per_value: ClassVar[Collection[str]] = ()  # further reply parts, as long as the update
    per_array: ClassVar[Collection[str]] = ()  # those with one number for each trainable array

    def __init__(self, server_learning_rate: float, server_momentum: float, weighting: str) -> None:
        if not 0 < server_learning_rate < math.inf:
            raise SettingsError(f"server_learning_rate must be above 0: {server_learning_rate}.")
        if not 0 <= server_momentum < 1:
            raise SettingsError(f"server_momentum must be from 0 to below 1: {server_momentum}.")
        if weighting not in ("examples", "uniform"):
            raise SettingsError(f"weighting must be 'examples' or 'uniform', not {weighting!r}.")
        self.server_learning_rate = server_learning_rate
        self.server_momentum = server_momentum
        self.weighting = weighting
        self.restart()

    def instructions(self) -> Mapping[str, Scalar | Vector]:
        """What every client is told besides the model."""
        return {}

    def server_step(self, mean: Mean) -> Vector:
        """The step d. The server then takes u <- beta u + d and x <- x - eta_g u."""
        return mean.update

    def forget_clients(self) -> None:
        """All clients' states have been reset to zero: drop what was summed from them."""

    def restart(self) -> None:
        """Forget everything, as at the start of a run."""
        self.state: dict[str, Vector] = {}  # the algorithm's own; it goes into checkpoints
        self.velocity: Vector | None = None
        self.ledger = Ledger()
        self.layout: Layout | None = None

    def open_round(self, clients: int, model: Sequence[Vector]) -> Config:
        """Begin a round among `clients` clients; return the config that they all get."""
        self.ledger.open_round(clients)
        config: Config = {
            wire.RULE: self.rule,
            wire.WEIGHTING: self.weighting,
            wire.STATE_TO: self.ledger.pending,
        }
        dtype = np.result_type(np.float32, *{a.dtype for a in model if a.dtype.kind == "f"})
        for name, value in self.instructions().items():
            if isinstance(value, np.ndarray):
                config[wire.VECTOR + name] = wire.encode(value.astype(dtype))
            else:
                config[name] = value
        return config

    def part_sizes(self, model: Sequence[Vector], layout: Layout) -> dict[str, int]:
        """The vectors that a reply must hold, with their lengths."""
        parameters = layout.parameters(model)
        return {
            **dict.fromkeys(["update", *self.per_value], sum(a.size for a in parameters)),
            "buffers": sum(a.size for a in layout.buffers(model)),
            **dict.fromkeys(self.per_array, len(parameters)),
        }

    def advance(
        self, model: Sequence[Vector], layout: Layout, total: Sum, divisor: float | None = None
    ) -> list[Vector]:
        """Accept the clients in `total` and return the next model.

        The mean divides by their weight, unless `divisor` is given.
        """
        if layout != self.layout and (self.state or self.velocity is not None):
            raise ProtocolError(
                "The clients now train other parameters than in earlier rounds, so the server's "
                "state no longer fits. Start a new strategy after freezing or unfreezing layers."
            )
        self.layout = layout
        self.ledger.accept(total.weights)
        weight = math.fsum(total.weights.values()) if divisor is None else divisor
        parts = {name: part / weight for name, part in total.parts.items()}
        for name in self.per_array:
            parts[name] = np.repeat(parts[name], [a.size for a in layout.parameters(model)])
        buffers = parts.pop("buffers")

        step = self.server_step(Mean(parts, weight, self.ledger.population))
        if self.server_momentum:
            previous = 0.0 if self.velocity is None else self.velocity
            step = self.velocity = self.server_momentum * previous + step
        moved = layout.subtract(model, self.server_learning_rate * step, buffers)
        if not all(np.isfinite(array).all() for array in layout.parameters(moved)):
            raise DivergedError("The run diverged: the server's step made the model infinite.")
        return moved

    def reset_clients(self) -> None:
        """Start all clients' states afresh: the server cannot take a lost one out of its sums."""
        self.ledger.versions.clear()
        self.forget_clients()
