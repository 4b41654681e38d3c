"""How a model's arrays map to the flat vectors that the algorithms work on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbloom.core.wire import Vector, difference


@dataclass(frozen=True)
class Layout:
    """Splits a model into trainable parameters, which an algorithm moves, and buffers."""

    trainable: str  # "1" or "0" for each array

    def parameters(self, arrays: Sequence[Vector]) -> list[Vector]:
        return [a for a, flag in zip(arrays, self.trainable, strict=True) if flag == "1"]

    def buffers(self, arrays: Sequence[Vector]) -> list[Vector]:
        return [a for a, flag in zip(arrays, self.trainable, strict=True) if flag == "0"]

    def changes(self, before: Sequence[Vector], after: Sequence[Vector]) -> dict[str, Vector]:
        """The parts that stand for a client's trained model `after`."""
        return {
            "update": difference(self.parameters(before), self.parameters(after)),
            "buffers": difference(self.buffers(before), self.buffers(after)),
        }

    def subtract(self, arrays: Sequence[Vector], step: Vector, buffers: Vector) -> list[Vector]:
        """Take `step` from the parameters and `buffers` from the buffers, keeping each dtype."""
        rest = {"1": step, "0": buffers}
        moved = []
        for array, flag in zip(arrays, self.trainable, strict=True):
            change, rest[flag] = np.split(rest[flag], [array.size])
            change = change.reshape(array.shape)
            if array.dtype.kind == "f":
                new = array - change
            else:  # in integers, which float64 cannot hold beyond 2**53
                new = array.astype(np.int64) + np.floor(0.5 - change).astype(np.int64)
            with np.errstate(over="ignore"):  # the caller checks for infinities
                moved.append(np.asarray(new).astype(array.dtype))
        return moved
