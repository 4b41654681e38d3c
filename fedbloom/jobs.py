"""What fedbloom's own ServerApp and ClientApp tell each other, around the algorithms' vectors.

A node gets one message a round for all the clients that it hosts, and answers with their sum.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from fedbloom.core.wire import Vector

KEY = "fedbloom.job"


class Job(BaseModel):
    kind: Literal["query", "train", "evaluate", "survey", "moments"]  # the last two are for sites
    settings: dict[str, Any]
    folder: str  # the run folder; for a site, the name under which it keeps this run's state
    data_schema: dict[str, Any] | None = None  # what the sites have agreed on
    import_path: list[str] = []  # the server's, in a simulation
    round: int = 0
    clients: list[int] = []
    versions: list[int] = []  # of each client's state
    work_shares: list[float] = []
    largest_weight: float = 0  # of any node in this round, for secure aggregation's ranges
    most_steps: int = 0


class Report(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    counts: dict[int, NonNegativeInt] = {}  # examples of each client that is in the sum
    failures: dict[int, str] = {}  # why the others are not
    scale: float = 1.0  # the reply's arrays times this are the weighted sum
    loss_sum: float = 0.0
    scores: list[dict[str, float]] = []  # of each client that evaluated
    model_checksum: int = 0
    holdings: dict[str, Any] = {}  # a site's answer to a survey
    fatal: str = ""  # why the node could do none of the job
    out_of_range: bool = False  # of secure aggregation, which stops the run


def content(
    note: BaseModel, arrays: Mapping[str, Vector] | ArrayRecord, **config: Any
) -> RecordDict:
    if not isinstance(arrays, ArrayRecord):
        arrays = ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})
    return RecordDict(
        {"arrays": arrays, KEY: ConfigRecord({**config, KEY: note.model_dump_json()})}
    )


def pack(model: Sequence[Vector]) -> Vector:
    """A model as one array of bytes, since Flower's cost grows with the number of arrays."""
    return np.concatenate([np.ravel(array).view(np.uint8) for array in model])


def model_record(model: Sequence[Vector]) -> ArrayRecord:
    """One record, for all of a round's messages to share."""
    return ArrayRecord({"model": Array(pack(model))})


def unpack(packed: Vector, like: Sequence[Vector]) -> list[Vector]:
    pieces = np.split(packed, np.cumsum([array.nbytes for array in like])[:-1])
    return [p.copy().view(a.dtype).reshape(a.shape) for p, a in zip(pieces, like, strict=True)]
