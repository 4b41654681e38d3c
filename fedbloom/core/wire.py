"""What the server half and the client half send each other. docs/wire.md is the contract."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Vector: TypeAlias = NDArray[Any]
Model: TypeAlias = Mapping[str, Vector]  # the arrays that travel, by name
Scalar: TypeAlias = bool | bytes | float | int | str
Config: TypeAlias = dict[str, Scalar]

PREFIX = "fedbloom."
RECORD = "fedbloom"  # the ConfigRecord that holds a reply's notes in the Message API

# In an instruction. A reply repeats RULE and STATE_TO, to show what it answers.
RULE = PREFIX + "rule"
WEIGHTING = PREFIX + "weighting"
STATE_FROM = PREFIX + "state-from"
STATE_TO = PREFIX + "state-to"
COUNT_KEY = PREFIX + "count-key"
VECTOR = PREFIX + "vector."

# In a reply's notes.
TRAINABLE = PREFIX + "trainable"
PARTS = PREFIX + "parts"
STATE_LOST = PREFIX + "state-lost"


def encode(array: Vector) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def decode(data: bytes) -> Vector:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def flatten(arrays: Sequence[Vector], dtype: DTypeLike = np.float64) -> Vector:
    """Join arrays into one vector, each in C order."""
    return np.concatenate([np.empty(0, dtype), *(np.ravel(array) for array in arrays)], dtype=dtype)


def weight(count: float, weighting: Scalar) -> float:
    """The weight w_i of a client with `count` examples."""
    return float(count > 0) if weighting == "uniform" else float(count)
