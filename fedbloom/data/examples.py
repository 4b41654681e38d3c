"""A data set as arrays, dealt to its clients."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data.schema import Schema


class Split(NamedTuple):
    """Of a client's examples."""

    trained: Vector
    held: Vector  # whose scores are reported
    validation: Vector = np.arange(0)  # whose scores choose a round, or among settings


@dataclass(frozen=True)
class Examples:
    """The `rows` of `inputs`, which may be mapped from disk and shared with other examples."""

    inputs: Vector  # images are (n, channels, height, width); an integer type spans 0 to 1
    rows: Vector
    labels: Vector  # one for each of `rows`
    checksum: int

    @classmethod
    def whole(cls, inputs: Vector, labels: Vector) -> "Examples":
        return cls(inputs, np.arange(len(labels)), labels, checksum(inputs, labels))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Vector) -> "Examples":
        return Examples(self.inputs, self.rows[chosen], self.labels[chosen], self.checksum)


@dataclass(frozen=True)
class Data:
    schema: Schema
    train: Examples
    test: Examples
    members: Sequence[Vector] = ()  # each client's examples among `train`
    splits: Sequence[Split] = ()  # of each client's members, where the data decides them
    patients: Sequence[Vector] = ()  # whose each member is, where that matters
    by_site: bool = False  # whether the clients are real sites, or could be
    scored: Vector | None = None  # in a simulation by site: whether each may send its scores
    validated: Vector | None = None  # and those of its validation examples
    account: Sequence[str] = ()  # how the user's files were read


def checksum(*arrays: Any, start: int = 0) -> int:
    """A CRC of arrays' contents, to notice changed data."""
    value = start
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return value
