"""The weighted sum of the replies, which is all that the server keeps of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedbloom.core.wire import Vector

_BLOCK = 2**14  # values at a time, so that the float64 terms stay in the CPU's cache


@dataclass
class Sum:
    """A running sum over accepted clients.

    It is kept in float64. The product of a count and a float32 is exact there, so the way in
    which clients are grouped on nodes hardly ever reaches a float32 model's last bit.
    """

    parts: dict[str, Vector] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)  # w_i by client id

    def add(self, parts: Mapping[str, Vector], scale: float, weights: Mapping[int, float]) -> None:
        """Add `scale * parts`, which stands for the clients in `weights`."""
        for name, part in parts.items():
            if name not in self.parts:
                self.parts[name] = np.zeros(len(part))
            total = self.parts[name]
            for start in range(0, len(part), _BLOCK):
                block = slice(start, start + _BLOCK)
                total[block] += np.multiply(part[block], scale, dtype=np.float64)
        self.weights.update(weights)


@dataclass(frozen=True)
class Mean:
    """What an algorithm's server step sees. Each vector is flat, over the trainable parameters."""

    parts: Mapping[str, Vector]  # sum q_i v_i for each vector v that the clients send
    weight: float  # sum of w_i over the accepted clients
    population: float  # sum of w_i over all clients

    @property
    def update(self) -> Vector:
        """sum q_i D_i, where D_i = x - y_i unless the client half sends something else."""
        return self.parts["update"]

    def __getitem__(self, name: str) -> Vector:
        return self.parts[name]
