"""Turns a node's weighted sums into the integers that secure aggregation adds, and back.

Flower's SecAgg+ scales by example counts and clips in silence. So it is given integers that it
passes through unchanged, and the scaling is done here, where leaving the range is an error.
Each value becomes two integers. One would round it by 1e-7, which training soon amplifies.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedbloom.core.wire import Vector, flatten
from fedbloom.errors import FedbloomError
from fedbloom.settings import Settings
from fedbloom.strategies.layout import Layout

LIMIT = 2**29  # Flower adds this, and keeps the result in an int32
_DIGITS, _FRACTION_BITS = 8, 96  # of `to_digits`: magnitudes from 1e-29 to 1e40


class OutOfRangeError(FedbloomError):
    """Its message holds nothing of the data, so a site may pass it on."""


def ranges(
    sizes: Mapping[str, int],
    model: Sequence[Vector],
    layout: Layout,
    settings: Settings,
    weight: float,
    steps: int,
) -> dict[str, Vector]:
    """The largest magnitude of each value, for nodes of at most that weight and those steps.

    Each is a power of two, which divides without rounding.
    """
    scales: dict[str, Vector | float] = dict.fromkeys(sizes, 1.0)
    # Counters grow with the steps, and so does FedNova's work; statistics have their own scale.
    scales["buffers"] = flatten(
        [
            np.maximum(1, np.nan_to_num(abs(a), posinf=0))
            if a.dtype.kind == "f"
            else np.full(a.shape, steps)
            for a in layout.buffers(model)
        ]
    )
    if "work" in sizes:
        scales["work"] = steps * settings.learning_rate / (1 - settings.momentum)
    bound = weight * (settings.dp_clip_norm or settings.secure_range)
    powers = {name: 2 ** np.ceil(np.log2(bound * scale)) for name, scale in scales.items()}
    return {name: np.broadcast_to(powers[name], sizes[name]) for name in sorted(sizes)}


def encode(parts: Mapping[str, Vector], scale: float, limits: Mapping[str, Vector]) -> Vector:
    """Without parts, the node adds zeros."""
    pieces = []
    for name, limit in limits.items():
        pieces.append(scale * parts[name].astype(np.float64) / limit if parts else 0 * limit)
        if (abs(pieces[-1]) > 1).any():
            raise OutOfRangeError(
                f"A value in a client's {name} is beyond what secure aggregation can add. Raise "
                "secure-range, unless the run is diverging."
            )
    rest, high = np.modf(flatten(pieces) * LIMIT)
    return np.concatenate([high, np.rint(rest * LIMIT)])


def decode(total: Vector, limits: Mapping[str, Vector]) -> dict[str, Vector]:
    high, low = np.split(total, 2)
    pieces = np.split(
        (high + low / LIMIT) / LIMIT, np.cumsum([limit.size for limit in limits.values()])[:-1]
    )
    return {name: piece * limits[name] for name, piece in zip(limits, pieces, strict=True)}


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
