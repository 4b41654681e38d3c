"""The base of all server halves: what an algorithm declares, and the hooks that a round calls."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from fedbloom.core.optimizers import OPTIMIZERS
from fedbloom.core.robust import AGGREGATIONS
from fedbloom.core.wire import Scalar, Vector
from fedbloom.errors import SettingsError

HOOKS = ("instructions", "combine_updates", "server_step", "forget_clients")
_RANGES: dict[str, Callable[[Any], bool]] = {
    "above 0": lambda value: 0 < value < math.inf,
    "0 or more": lambda value: 0 <= value < math.inf,
    "from 0 to below 1": lambda value: 0 <= value < 1,
    "a share from 0 to 1": lambda value: 0 <= (value or 0) <= 1,
    "1 or more, and whole": lambda value: value >= 1 and value == int(value),
    "the `name` of a LocalRule": lambda value: isinstance(value, str),
}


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


class _TheOptimizers:
    """A default that goes by the server optimizer."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, algorithm: Any, kind: Any) -> Any:
        chosen = (kind if algorithm is None else algorithm).server_optimizer
        return getattr(OPTIMIZERS.get(chosen, OPTIMIZERS["sgd"]), self._name)


class Algorithm:
    """An option is a class attribute that holds its default. A keyword of its name overrides it."""

    rule: ClassVar[str] = "fedavg"  # the name of the client half
    per_value: ClassVar[Collection[str]] = ()  # further reply parts, as long as the update
    per_array: ClassVar[Collection[str]] = ()  # those with one number for each shared array
    excludes: ClassVar[Mapping[str, str]] = {}  # settings that must be off, each with the reason
    twin: ClassVar[str] = ""  # the rule by which each client also trains a model of its own
    pooled: ClassVar[bool] = False  # whether one client trains on the examples of all

    server_optimizer: str = "sgd"
    server_learning_rate: Any = _TheOptimizers("rate")
    beta1: Any = _TheOptimizers("beta1")
    beta2: float = 0.99
    tau: float = 1e-3
    aggregation: str = "mean"
    tolerate: int = 0
    mixing: bool = True
    personal: str = "none"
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
        check_choices(self)

    def instructions(self) -> Mapping[str, Scalar | Vector]:
        """What every client is told besides the model."""
        return {}

    def combine_updates(self, updates: Vector, weights: Vector) -> Vector:
        """`mean.update`, from a row for each accepted client and their w_i.

        Unless this is overridden, the server keeps a running sum and never holds the rows.
        """
        return weights @ updates / weights.sum()  # type: ignore[no-any-return]

    def server_step(self, mean: Mean) -> Vector:
        """The step d. The server's optimizer then takes it."""
        return mean.update

    def forget_clients(self) -> None:
        """All clients' states have been reset to zero: drop what was summed from them."""


def overrides(algorithm: Algorithm, hook: str) -> bool:
    return getattr(getattr(algorithm, hook), "__func__", None) is not getattr(Algorithm, hook)


def require(algorithm: Algorithm, option: str, allowed: str | list[str]) -> None:
    """Raises unless the option lies in one of `_RANGES`, or is among these names."""
    value = getattr(algorithm, option)
    with suppress(TypeError):
        if _RANGES[allowed](value) if isinstance(allowed, str) else value in allowed:
            return
    what = allowed if isinstance(allowed, str) else " or ".join(map(repr, allowed))
    raise SettingsError(f"{option} must be {what}, not {value!r}.")


def check_choices(a: Algorithm) -> None:
    require(a, "server_optimizer", [*OPTIMIZERS])
    require(a, "server_learning_rate", "above 0")
    require(a, "server_momentum", "from 0 to below 1")
    require(a, "weighting", ["examples", "uniform"])
    require(a, "rule", "the `name` of a LocalRule")
    require(a, "quorum", "a share from 0 to 1")
    require(a, "aggregation", ["mean", *AGGREGATIONS])
    if a.server_optimizer != "sgd":
        require(a, "beta1", "from 0 to below 1")
        require(a, "beta2", "from 0 to below 1")
        require(a, "tau", "above 0")
    if a.aggregation == "mean":
        return
    if not a.tolerate:
        raise SettingsError(f"{a.aggregation} needs tolerate: how many clients may be bad, from 1.")
    require(a, "tolerate", "1 or more, and whole")
    if a.per_value or overrides(a, "combine_updates"):
        reason = "it has a combine_updates of its own"
        if a.per_value:
            reason = f"it sums its clients' {min(a.per_value)!r}, which one bad client would ruin"
        raise SettingsError(f"{type(a).__name__} cannot run with {a.aggregation}: {reason}.")
