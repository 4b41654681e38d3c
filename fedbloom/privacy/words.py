"""Turns a node's sums into the 64-bit words that secure aggregation adds, and back.

A value that leaves the range is an error, and is never clipped.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedbloom.core.layout import Layout
from fedbloom.core.replies import Reply, Shapes
from fedbloom.core.wire import Model, Vector, flatten
from fedbloom.errors import OutOfRangeError
from fedbloom.settings import Settings

LIMIT = 2**52  # of a word's magnitude, so that the sum of MOST_NODES fits
MOST_NODES = 2**10
_DIGITS, _FRACTION_BITS = 5, 104  # of a float whose scale nobody knows: from 1e-31 to 1e46
_WIDE = "wide:"  # before the name of such a part
_LOSS = "training loss"


class FixedPoint:
    """A stage on a node's sum in training, for nodes of at `most` a weight and some steps."""

    def __init__(
        self,
        shapes: Shapes,
        model: Model,
        layout: Layout,
        s: Settings,
        most: tuple[float, int],
        noise: float,
    ) -> None:
        """`noise` is the multiplier, if the nodes add noise."""
        weight, steps = max(1.0, most[0]) + 8 * noise, most[1]
        self._deviation = noise * s.dp_clip_norm
        scales: dict[str, Vector | float] = dict.fromkeys(shapes, 1.0)
        scales["buffers"] = flatten([_scale(array, steps) for array in layout.buffers(model)])
        scales["work"] = steps * s.learning_rate / (1 - s.momentum)
        bound = weight * (s.dp_clip_norm if s.level == "client" else s.secure_range)
        # The largest magnitude of each value: a power of two, which divides without rounding.
        powers = {name: 2 ** np.ceil(np.log2(bound * scales[name])) for name in shapes}
        self.limits = {name: np.broadcast_to(power, shapes[name]) for name, power in powers.items()}

    def __call__(self, reply: Reply) -> Reply:
        """Without parts, the node adds zeros. Its loss goes among the words."""
        shares = {name: reply.parts.get(name, 0) / limit for name, limit in self.limits.items()}
        if wild := [name for name, share in shares.items() if (abs(share) > 1).any()]:
            raise OutOfRangeError(
                f"A value in a client's {wild[0]} is beyond what secure aggregation can add. Raise "
                "secure-range, unless the run is diverging."
            )
        words = {name: np.rint(share * LIMIT).astype(np.int64) for name, share in shares.items()}
        notes = (
            {"noise": self._deviation / self.limits["update"][0] * LIMIT} if self._deviation else {}
        )
        words |= encode({_LOSS: reply.loss_sum})
        return replace(reply, parts=words, loss_sum=0.0, notes=notes)

    def decode(self, reply: Reply) -> Reply:
        sums = decode(reply.parts)
        loss = float(sums.pop(_LOSS, 0.0))
        fit = [
            name
            for name, limit in self.limits.items()
            if np.shape(sums.get(name, 0)) == limit.shape
        ]
        parts = {name: sums[name] / LIMIT * self.limits[name] for name in fit}
        return replace(reply, parts=parts, loss_sum=loss)


def _scale(buffer: Vector, steps: int) -> Vector:
    """Counters grow with the steps, as FedNova's work does. Statistics have their own scale."""
    own = np.maximum(1, np.nan_to_num(abs(buffer), posinf=0)) if buffer.dtype.kind == "f" else steps
    return np.broadcast_to(own, buffer.shape)


def encode(sums: Mapping[str, Vector | float]) -> dict[str, Vector]:
    """Whole numbers stay as they are. A float takes several words, and one says if it is NaN."""
    words = {}
    for name, given in sums.items():
        if (values := np.asarray(given)).dtype.kind != "f":
            words[name] = values.astype(np.int64)
            continue
        known = np.where(finite := np.isfinite(values), values, 0).astype(np.float64)
        if (abs(known) >= LIMIT**_DIGITS / 2.0**_FRACTION_BITS).any():
            raise OutOfRangeError(
                f"A site's {name} is too large for secure aggregation. If that is the sum of a "
                "feature, use log scaling."
            )
        rest, digits = known * 2.0**_FRACTION_BITS, []
        for _ in range(_DIGITS):
            digits.append(np.trunc(np.fmod(rest, LIMIT)))
            rest = np.trunc(rest / LIMIT)
        words[_WIDE + name] = np.stack([*digits, ~finite], -1).astype(np.int64)
    return words


def decode(words: Mapping[str, Vector]) -> dict[str, Vector]:
    sums = {}
    for name, total in words.items():
        if not name.startswith(_WIDE) or total.shape[-1:] != (_DIGITS + 1,):
            sums[name] = total
            continue
        rows = total.reshape(-1, _DIGITS + 1).tolist()
        wholes = [sum(digit * LIMIT**i for i, digit in enumerate(row[:-1])) for row in rows]
        values = np.array([whole / 2**_FRACTION_BITS for whole in wholes]).reshape(total.shape[:-1])
        sums[name.removeprefix(_WIDE)] = np.where(total[..., -1], np.nan, values)
    return sums
