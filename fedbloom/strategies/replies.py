"""Checks each client's reply against the global model, and sums the good ones."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedbloom.core import wire
from fedbloom.core.wire import Vector
from fedbloom.errors import ProtocolError, QuorumError
from fedbloom.strategies.algorithm import Algorithm
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.sums import Sum

NOT_FINITE = "it holds NaN or infinity"
LOST_STATE = "it has lost its state"


class BadReplyError(Exception):
    """A reply that is dropped, with the reason."""


@dataclass(frozen=True)
class Reply:
    """A reply in either API. Its arrays stay encoded until their turn comes."""

    client: int
    count: Any
    arrays: Mapping[str, bytes]
    notes: Mapping[str, Any]  # empty from a plain client, which sends its trained model


@dataclass
class Verdict:
    total: Sum = field(default_factory=Sum)
    layout: Layout | None = None
    dropped: dict[int, str] = field(default_factory=dict)


def check_parts(parts: Mapping[str, Vector], sizes: Mapping[str, int]) -> None:
    if parts.keys() != sizes.keys():
        raise BadReplyError(f"it holds the parts {sorted(parts)}, not {sorted(sizes)}")
    for name, part in parts.items():
        if part.shape != (sizes[name],) or part.dtype.kind != "f":
            raise BadReplyError(
                f"its {name} is {part.dtype} of shape {part.shape}, not {sizes[name]} floats"
            )
        if not np.isfinite(part).all():
            raise BadReplyError(NOT_FINITE)


@dataclass(frozen=True)
class Review:
    """Judges one round's replies. The outcome does not depend on their order or on node ids."""

    algorithm: Algorithm
    model: Mapping[str, Vector]
    plain_layout: Layout | ProtocolError  # for plain clients, or why they cannot be served

    def __call__(self, replies: Sequence[Reply]) -> Verdict:
        verdict = Verdict(layout=self._commonest_layout(replies))
        empty = set()
        for reply in sorted(replies, key=_by_content):
            if reply.client in verdict.total.weights:
                continue  # a duplicate
            try:
                weight = wire.weight(_count(reply), self.algorithm.weighting)
                if not weight:
                    empty.add(reply.client)
                    continue
                parts = self._parts(reply, verdict)
            except BadReplyError as reason:
                verdict.dropped[reply.client] = str(reason)
            else:
                verdict.total.add(parts, weight, {reply.client: weight})
        if empty and not verdict.total.weights and not verdict.dropped:
            raise QuorumError("Every client reported 0 examples, so there is nothing to average.")
        ledger = self.algorithm.ledger
        ledger.weights.update(dict.fromkeys(empty - ledger.weights.keys(), 0.0))
        for client in verdict.total.weights:
            verdict.dropped.pop(client, None)
        return verdict

    def _commonest_layout(self, replies: Sequence[Reply]) -> Layout | None:
        floats = [array.dtype.kind == "f" for array in self.model.values()]
        votes = Counter(
            flags
            for flags in (reply.notes.get(wire.TRAINABLE) for reply in replies)
            if isinstance(flags, str) and len(flags) == len(floats)
            if all(f == "0" or (f == "1" and ok) for f, ok in zip(flags, floats, strict=True))
        )
        layouts = [Layout(flags) for flags in sorted(votes)]
        return max(
            layouts, key=lambda x: (votes[x.trainable], x == self.algorithm.layout), default=None
        )

    def _parts(self, reply: Reply, verdict: Verdict) -> dict[str, Vector]:
        arrays = {name: _decode(name, data) for name, data in reply.arrays.items()}
        model = list(self.model.values())
        if reply.notes:
            parts = self._declared_parts(reply.notes, list(arrays.values()), verdict.layout)
        else:
            trained = self._like_model(arrays)
            if isinstance(self.plain_layout, ProtocolError):
                raise self.plain_layout
            verdict.layout = verdict.layout or self.plain_layout
            parts = verdict.layout.changes(model, trained)
        assert verdict.layout is not None
        check_parts(parts, self.algorithm.part_sizes(model, verdict.layout))
        return parts

    def _declared_parts(
        self, notes: Mapping[str, Any], arrays: list[Vector], layout: Layout | None
    ) -> dict[str, Vector]:
        if notes.get(wire.STATE_TO) != self.algorithm.ledger.pending:
            raise BadReplyError("it answers another round")
        if notes.get(wire.RULE) != self.algorithm.rule:
            raise BadReplyError(f"it ran {notes.get(wire.RULE)}, not {self.algorithm.rule}")
        if notes.get(wire.STATE_LOST):
            raise BadReplyError(LOST_STATE)
        if layout is None or notes.get(wire.TRAINABLE) != layout.trainable:
            raise BadReplyError("its trainable arrays are not those of the model and other clients")
        names = str(notes.get(wire.PARTS)).split(",")
        if len(names) != len(arrays):
            raise BadReplyError(f"it holds {len(arrays)} arrays for the parts {names}")
        return dict(zip(names, arrays, strict=True))

    def _like_model(self, arrays: Mapping[str, Vector]) -> list[Vector]:
        if missing := [name for name in self.model if name not in arrays]:
            raise BadReplyError(f"it lacks the array {missing[0]!r}")
        if extra := [name for name in arrays if name not in self.model]:
            raise BadReplyError(f"it holds an array {extra[0]!r} that the model has not")
        for name, array in self.model.items():
            if arrays[name].shape != array.shape:
                raise BadReplyError(
                    f"its array {name!r} has shape {arrays[name].shape}, not {array.shape}"
                )
        return [arrays[name] for name in self.model]


def _by_content(reply: Reply) -> tuple[str, list[int]]:
    return repr(reply.count), [zlib.crc32(reply.arrays[name]) for name in sorted(reply.arrays)]


def _count(reply: Reply) -> float:
    if not isinstance(reply.count, int | float) or not 0 <= reply.count < math.inf:
        raise BadReplyError(f"its example count is {reply.count!r}, not a number of 0 or more")
    return reply.count


def _decode(name: str, data: bytes) -> Vector:
    try:
        array = wire.decode(data)
    except Exception as error:  # a damaged header fails in many ways
        raise BadReplyError(f"its array {name!r} cannot be read ({error})") from error
    if array.dtype.kind not in "fiub":
        raise BadReplyError(f"its array {name!r} holds {array.dtype}, not real numbers")
    return array
