"""The round: instruct, check, reduce, count the quorum, step, reset. Every transport feeds this."""

import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedbloom.core import optimizers, wire
from fedbloom.core.algorithm import Algorithm, Mean
from fedbloom.core.layout import Layout
from fedbloom.core.ledger import Ledger
from fedbloom.core.quorum import Quorum
from fedbloom.core.reducers import Sum
from fedbloom.core.replies import (
    LOST_STATE,
    NO_EXAMPLES,
    BadReplyError,
    Reply,
    Shapes,
    check,
    part_shapes,
)
from fedbloom.core.wire import Config, Model, Vector
from fedbloom.errors import DivergedError, ProtocolError


@dataclass
class Federation:
    """What the server carries from one round to the next, besides the model."""

    algorithm: Algorithm
    quorum: Quorum
    note: Callable[[str], None]
    layout: Layout  # in a user's app it is empty until clients have replied
    ledger: Ledger = field(default_factory=Ledger)
    velocity: Vector | None = None
    moments: dict[str, Vector] = field(default_factory=dict)  # of an adaptive optimizer


class Round:
    """Send each client of the cohort the model and `config`, `add` the replies, and `close`."""

    def __init__(
        self, federation: Federation, number: int, model: Model, cohort: list[int], reducer: Sum
    ) -> None:
        self.federation, self.algorithm, self.number = federation, federation.algorithm, number
        self.model, self.cohort, self.reducer = model, cohort, reducer
        self.layout = federation.layout
        self.total = Reply(failures=dict.fromkeys(cohort, "it did not reply"))
        # Random, so that a second attempt at a round can never be mistaken for the first.
        self.version = 1 + secrets.randbits(52)
        self.algorithm.population = federation.ledger.population
        self.config: Config = {
            wire.RULE: self.algorithm.rule,
            wire.WEIGHTING: self.algorithm.weighting,
            wire.STATE_TO: self.version,
        }
        floats = {array.dtype for array in model.values() if array.dtype.kind == "f"}
        for name, value in self.algorithm.instructions().items():
            if isinstance(value, np.ndarray):
                value = value.astype(np.result_type(np.float32, *floats))
                self.config[wire.VECTOR + name] = wire.encode(value)
            else:
                self.config[name] = value.item() if isinstance(value, np.generic) else value

    @cached_property
    def shapes(self) -> Shapes:
        """Of a reply's parts. A user's app settles `layout` before this is first read."""
        return part_shapes(self.algorithm, self.model, self.layout)

    def state_from(self, client: int) -> int:
        return self.federation.ledger.versions.get(client, 0)

    def add(self, reply: Reply, clients: Collection[int]) -> None:
        """Take the reply that was asked of these clients, or leave them out."""
        try:
            check(reply, clients, self.shapes)
        except BadReplyError as reason:
            self.leave_out(clients, str(reason))
            return
        self.total.include(reply)
        if reply.counts:
            (count, *_), weighting = reply.counts.values(), self.algorithm.weighting
            self.reducer.add(reply.parts, 1 if reply.summed else wire.weight(count, weighting))
        reply.parts = {}  # whoever still holds the reply should not hold its arrays

    def leave_out(self, clients: Collection[int], cause: str) -> None:
        for client in clients:
            self.total.failures[client] = cause
            if cause == NO_EXAMPLES:
                self.federation.ledger.weights.setdefault(client, 0.0)

    def close(self, away: Collection[int] = ()) -> dict[str, Vector] | None:
        """The next model, or None if the round does not count. `away` are absent clients."""
        federation, secret = self.federation, self.reducer.secret_cohort
        accepted, size, failures = len(self.total.counts), len(self.cohort), self.total.failures
        # A secret cohort always takes its step. The quorum then only stops a run that is broken.
        if secret and size:
            federation.quorum.reached(size if accepted else 0, size, failures)
        model = None
        if secret or federation.quorum.reached(accepted, size, failures, self.reducer.least):
            model = self._step()
        else:
            cause = f"only {accepted} of {size} clients gave a usable reply"
            federation.note(f"round {self.number}: {cause}, so the model stays as it was.")
        gone = self.algorithm.per_value and federation.ledger.miss([*failures, *away])
        if gone or LOST_STATE in failures.values():
            # All start afresh, since the server cannot take one client's state out of its sums.
            cause = f"the clients {gone} have left" if gone else "a client lost its state"
            federation.note(f"round {self.number}: {cause}, so all clients' states are reset.")
            federation.ledger.versions.clear()
            self.algorithm.forget_clients()
        return model

    def _step(self) -> dict[str, Vector]:
        federation, algorithm, ledger = self.federation, self.algorithm, self.federation.ledger
        layout = self.layout
        remembers = algorithm.state or federation.moments or federation.velocity is not None
        if remembers and federation.layout.roles and federation.layout != layout:
            raise ProtocolError(
                "The clients now train other parameters than in earlier rounds, so the server's "
                "state no longer fits. Start a new strategy after freezing or unfreezing layers."
            )
        federation.layout = layout
        weights = {c: wire.weight(n, algorithm.weighting) for c, n in self.total.counts.items()}
        if not self.reducer.secret_cohort:
            ledger.accept(weights, self.version)
        parts, weight = self.reducer.reduce(math.fsum(weights.values()))
        sizes, buffers = [a.size for a in layout.shared(self.model)], parts.pop("buffers")
        for name in algorithm.per_array:
            parts[name] = np.repeat(parts[name], sizes)

        step = np.asarray(algorithm.server_step(Mean(parts, weight, ledger.population)))
        if step.shape != (sum(sizes),):
            raise ProtocolError(
                f"{type(algorithm).__name__}'s step has shape {step.shape}. combine_updates and "
                f"server_step must each return a vector as long as an update, {sum(sizes)}."
            )
        options = algorithm.server_optimizer, algorithm.beta1, algorithm.beta2, algorithm.tau
        step = optimizers.adapted(step, federation.moments, *options)
        if algorithm.server_momentum:
            previous = 0.0 if federation.velocity is None else federation.velocity
            step = federation.velocity = algorithm.server_momentum * previous + step
        moved = layout.subtract(self.model, algorithm.server_learning_rate * step, buffers)
        if not all(np.isfinite(array).all() for array in layout.shared(moved)):
            raise DivergedError("The run diverged: the server's step made the model infinite.")
        return moved
