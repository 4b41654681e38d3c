"""Turns a node's weighted sums into the integers that secure aggregation adds, and back.

Flower's SecAgg+ scales by example counts and clips in silence. So it is given integers that it
passes through unchanged, and the scaling is done here, where leaving the range is an error.
Each value becomes two integers. One would round it by 1e-7, which training soon amplifies.
"""

from dataclasses import replace

import numpy as np

from fedbloom.core.layout import Layout
from fedbloom.core.replies import Reply, Shapes
from fedbloom.core.wire import Model, Vector, flatten
from fedbloom.errors import OutOfRangeError
from fedbloom.settings import Settings

LIMIT = 2**29  # Flower adds this, and keeps the result in an int32
_DIGITS, _FRACTION_BITS = 8, 96  # of `to_digits`: magnitudes from 1e-29 to 1e40


class FixedPoint:
    """A stage on a node's sum, for nodes of at most that weight and those steps."""

    def __init__(
        self, shapes: Shapes, model: Model, layout: Layout, s: Settings, weight: float, steps: int
    ) -> None:
        scales: dict[str, Vector | float] = dict.fromkeys(shapes, 1.0)
        scales["buffers"] = flatten([_scale(array, steps) for array in layout.buffers(model)])
        scales["work"] = steps * s.learning_rate / (1 - s.momentum)
        bound = weight * (s.dp_clip_norm or s.secure_range)
        # The largest magnitude of each value: a power of two, which divides without rounding.
        powers = {name: 2 ** np.ceil(np.log2(bound * scales[name])) for name in sorted(shapes)}
        self.limits = {name: np.broadcast_to(power, shapes[name]) for name, power in powers.items()}

    def __call__(self, reply: Reply) -> Reply:
        """Without parts, the node adds zeros."""
        shares = {name: reply.parts.get(name, 0) / limit for name, limit in self.limits.items()}
        if wild := [name for name, share in shares.items() if (abs(share) > 1).any()]:
            raise OutOfRangeError(
                f"A value in a client's {wild[0]} is beyond what secure aggregation can add. Raise "
                "secure-range, unless the run is diverging."
            )
        rest, high = np.modf(flatten([*shares.values()]) * LIMIT)
        return replace(reply, parts={"sum": np.concatenate([high, np.rint(rest * LIMIT)])})

    def decode(self, total: Vector) -> dict[str, Vector]:
        high, low = np.split(total, 2)
        ends = np.cumsum([limit.size for limit in self.limits.values()])
        pieces = np.split((high + low / LIMIT) / LIMIT, ends[:-1])
        return {n: p * self.limits[n] for n, p in zip(self.limits, pieces, strict=True)}


def _scale(buffer: Vector, steps: int) -> Vector:
    """Counters grow with the steps, as FedNova's work does. Statistics have their own scale."""
    own = np.maximum(1, np.nan_to_num(abs(buffer), posinf=0)) if buffer.dtype.kind == "f" else steps
    return np.broadcast_to(own, buffer.shape)


def to_halves(counts: Vector) -> Vector:
    """For whole numbers of up to 58 bits."""
    return np.concatenate(np.divmod(counts.ravel(), LIMIT), dtype=np.float64)


def from_halves(total: Vector) -> Vector:
    high, low = np.split(total.astype(np.int64), 2)
    return high * LIMIT + low


def to_digits(values: Vector) -> Vector:
    """For the few values whose scale nobody knows beforehand: several integers for each."""
    if not (abs(values) < LIMIT**_DIGITS / 2.0**_FRACTION_BITS).all():
        raise OutOfRangeError("A feature is too large for secure aggregation: use log scaling.")
    wholes = [int(value * 2.0**_FRACTION_BITS) for value in values.ravel().tolist()]
    digits = [[abs(w) // LIMIT**i % LIMIT for i in range(_DIGITS)] for w in wholes]
    return (np.array(digits, np.float64) * np.sign(values).reshape(-1, 1)).ravel()


def from_digits(total: Vector) -> Vector:
    rows = total.reshape(-1, _DIGITS).tolist()
    wholes = [sum(int(digit) * LIMIT**i for i, digit in enumerate(row)) for row in rows]
    return np.array([whole / 2**_FRACTION_BITS for whole in wholes])
