"""A reply, and the check that every reply passes before it counts."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from fedbloom.core.algorithm import Algorithm
from fedbloom.core.layout import Layout
from fedbloom.core.wire import Model

NOT_FINITE = "it holds NaN or infinity"
LOST_STATE = "it has lost its state"
NO_EXAMPLES = "it has no examples"

Shapes: TypeAlias = dict[str, tuple[int, ...]]


@dataclass
class Reply:
    """What one client sends back, or a node for all the clients that it hosts."""

    counts: dict[int, Any] = field(default_factory=dict)  # examples of each client that it holds
    parts: dict[str, Any] = field(default_factory=dict)  # arrays, by name
    summed: bool = False  # whether these are sum w_i v_i, and not one client's own v_i
    loss_sum: float = 0.0  # over all examples, in training
    failures: dict[int, str] = field(default_factory=dict)  # why other clients are not in it
    notes: dict[str, Any] = field(default_factory=dict)

    def include(self, other: "Reply") -> None:
        """Take in all of another reply but its parts, which are a reducer's to add."""
        self.counts |= other.counts
        self.loss_sum += other.loss_sum
        self.failures |= other.failures
        for client in other.counts:
            self.failures.pop(client, None)


Stage: TypeAlias = Callable[[Reply], Reply]  # changes a reply on its way from client to server


class BadReplyError(Exception):
    """A reply that is left out, with the reason."""


def part_shapes(algorithm: Algorithm, model: Model, layout: Layout) -> Shapes:
    """The parts of a reply to training."""
    shared = layout.shared(model)
    return {
        **dict.fromkeys(["update", *algorithm.per_value], (sum(a.size for a in shared),)),
        "buffers": (sum(a.size for a in layout.buffers(model)),),
        **dict.fromkeys(algorithm.per_array, (len(shared),)),
    }


def check(
    reply: Reply, clients: Collection[int], shapes: Shapes, undefined: Collection[str] = ()
) -> None:
    """Raises unless it answers for just these clients, with finite parts of these shapes.

    Parts named in `undefined` need not be finite, as a precision is not without a positive.
    """
    if sorted([*reply.counts, *reply.failures]) != sorted(clients):
        raise BadReplyError("its node answered for other clients")
    if not reply.counts:
        return
    for count in reply.counts.values():
        if not isinstance(count, int | float) or not 0 <= count < math.inf:
            raise BadReplyError(f"its example count is {count!r}, not a number of 0 or more")
        if not count:
            raise BadReplyError(NO_EXAMPLES)
    if missing := [name for name in shapes if name not in reply.parts]:
        raise BadReplyError(f"it lacks the array {missing[0]!r}")
    for name, array in reply.parts.items():
        if name not in shapes:
            raise BadReplyError(f"it holds an array {name!r} that the model has not, nor per_value")
        if array.dtype.kind not in "fiub":
            raise BadReplyError(f"its array {name!r} holds {array.dtype}, not real numbers")
        if array.shape != shapes[name]:
            raise BadReplyError(f"its array {name!r} has shape {array.shape}, not {shapes[name]}")
        if name not in undefined and not np.isfinite(array).all():
            raise BadReplyError(NOT_FINITE)
    if not math.isfinite(reply.loss_sum):
        raise BadReplyError(NOT_FINITE)
