"""What fedbloom's own ServerApp and ClientApp tell each other, around the algorithms' vectors.

A node gets one message a round for all the clients that it hosts, and answers with their sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from fedbloom.wire import Vector

KEY = "fedbloom.job"


class Job(BaseModel):
    kind: Literal["query", "train", "evaluate"]
    settings: dict[str, Any]
    folder: str
    round: int = 0
    clients: list[int] = []
    versions: list[int] = []  # of each client's state
    work_shares: list[float] = []


class Report(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    counts: dict[int, NonNegativeInt] = {}  # examples of each client that is in the sum
    failures: dict[int, str] = {}  # why the others are not
    scale: float = 1.0  # the reply's arrays times this are the weighted sum
    loss_sum: float = 0.0
    scores: list[dict[str, float]] = []  # of each client that evaluated
    model_checksum: int = 0
    fatal: str = ""  # why the run cannot go on


def content(
    note: BaseModel, arrays: Mapping[str, Vector] | ArrayRecord, **config: Any
) -> RecordDict:
    if not isinstance(arrays, ArrayRecord):
        arrays = ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})
    return RecordDict(
        {"arrays": arrays, KEY: ConfigRecord({**config, KEY: note.model_dump_json()})}
    )


def pack(model: Sequence[Vector]) -> ArrayRecord:
    """A model as one array of bytes, since Flower's cost grows with the number of arrays."""
    packed = np.concatenate([np.ravel(array).view(np.uint8) for array in model])
    return ArrayRecord({"model": Array(packed)})


def unpack(packed: Vector, like: Sequence[Vector]) -> list[Vector]:
    pieces = np.split(packed, np.cumsum([array.nbytes for array in like])[:-1])
    return [p.copy().view(a.dtype).reshape(a.shape) for p, a in zip(pieces, like, strict=True)]
