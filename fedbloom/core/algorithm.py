"""The base of all server halves: what an algorithm declares, and the hooks that a round calls."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from fedbloom.core.wire import Scalar, Vector
from fedbloom.errors import SettingsError

HOOKS = ("instructions", "combine_updates", "server_step", "forget_clients")


@dataclass(frozen=True)
class Mean:
    """What an algorithm's server step sees. Each vector is flat, over the shared parameters."""

    parts: Mapping[str, Vector]  # sum q_i v_i for each vector v that the clients send
    weight: float  # sum of w_i over the accepted clients
    population: float  # sum of w_i over all clients

    @property
    def update(self) -> Vector:
        """sum q_i D_i, where D_i = x - y_i unless the client half sends something else."""
        return self.parts["update"]

    def __getitem__(self, name: str) -> Vector:
        return self.parts[name]


class Algorithm:
    """An option is a class attribute that holds its default. A keyword of its name overrides it."""

    rule: ClassVar[str] = "fedavg"  # the name of the client half
    per_value: ClassVar[Collection[str]] = ()  # further reply parts, as long as the update
    per_array: ClassVar[Collection[str]] = ()  # those with one number for each shared array
    excludes: ClassVar[Mapping[str, str]] = {}  # settings that must be off, each with the reason

    server_learning_rate: float = 1.0
    server_momentum: float = 0.0
    weighting: str = "examples"
    quorum: float | None = None  # then 0 in a user's app, and half in fedbloom's own runs

    state: dict[str, Any]  # arrays and numbers that it keeps between rounds
    population: float  # sum of w_i over all clients, from the start of each round
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]  # so that a run's settings can record them
    _defined: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls._defined = time.perf_counter_ns()  # see `rule_named`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments, self.state = (args, kwargs), {}
        return self

    def __init__(self, **options: Any) -> None:
        for name, value in options.items():
            if not hasattr(type(self), name):
                raise TypeError(f"unexpected keyword argument {name!r}")
            setattr(self, name, value)
        for name, fits, what in (
            ("server_learning_rate", 0 < self.server_learning_rate < math.inf, "above 0"),
            ("server_momentum", 0 <= self.server_momentum < 1, "from 0 to below 1"),
            ("weighting", self.weighting in ("examples", "uniform"), "'examples' or 'uniform'"),
            ("rule", isinstance(self.rule, str), "the `name` of a LocalRule"),
            ("quorum", 0 <= (self.quorum or 0) <= 1, "a share from 0 to 1"),
        ):
            if not fits:
                raise SettingsError(f"{name} must be {what}, not {getattr(self, name)!r}.")

    def instructions(self) -> Mapping[str, Scalar | Vector]:
        """What every client is told besides the model."""
        return {}

    def combine_updates(self, updates: Vector, weights: Vector) -> Vector:
        """`mean.update`, from a row for each accepted client and their w_i.

        Unless this is overridden, the server keeps a running sum and never holds the rows.
        """
        return weights @ updates / weights.sum()  # type: ignore[no-any-return]

    def server_step(self, mean: Mean) -> Vector:
        """The step d. The server then takes u <- beta u + d and x <- x - eta_g u."""
        return mean.update

    def forget_clients(self) -> None:
        """All clients' states have been reset to zero: drop what was summed from them."""


def overrides(algorithm: Algorithm, hook: str) -> bool:
    return getattr(getattr(algorithm, hook), "__func__", None) is not getattr(Algorithm, hook)
