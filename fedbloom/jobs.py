"""What fedbloom's own ServerApp and ClientApp tell each other: a job, and the reply to it.

A node gets one message a round for all the clients that it hosts, and answers with their sum.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, TypeAdapter

from fedbloom.core.replies import Reply
from fedbloom.core.wire import Model, Vector

KEY = "fedbloom.job"
_REPLY = TypeAdapter(Reply)


class Job(BaseModel):
    kind: Literal["query", "train", "evaluate", "survey", "findings", "moments"]  # 3 are for sites
    settings: dict[str, Any]
    folder: str  # the run folder; for a site, the name under which it keeps this run's state
    data_schema: dict[str, Any] | None = None  # what the sites have agreed on
    measured: list[str] = []  # with `windows`: as for `fitting.Moments`
    windows: list[list[float]] = []
    import_path: list[str] = []  # the server's, in a simulation
    round: int = 0
    clients: list[int] = []
    versions: dict[int, int] = {}  # of each client's state
    work_shares: dict[int, float] = {}
    masked_range: tuple[float, int] = (0, 0)  # the most weight and steps of any node in the round
    adds_zeros: bool = False  # whether it masks even an empty sum, so as not to show that it is
    # What came with it, which the node fills in:
    config: Any = None
    packed: Any = None  # the model
    masked: bool = False  # whether its reply goes into secure aggregation


def encode(note: Job | Reply) -> str:
    """Without arrays. Unlike pydantic's, this JSON can hold a path that is not UTF-8."""
    return json.dumps(vars(replace(note, parts={}) if isinstance(note, Reply) else note))


def job_in(config: Mapping[str, Any], packed: Vector, masked: bool) -> Job:
    came = {"config": config, "packed": packed, "masked": masked}
    return Job.model_validate(json.loads(config[KEY]) | came)


def reply_in(config: Mapping[str, Any]) -> Reply:
    return replace(_REPLY.validate_python(json.loads(config[KEY])), parts={})


def record(arrays: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def content(note: Job | Reply, arrays: ArrayRecord, config: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"arrays": arrays, KEY: ConfigRecord({**config, KEY: encode(note)})})


def pack(model: Model) -> Vector:
    """A model as one array of bytes, since Flower's cost grows with the number of arrays."""
    arrays = (np.ravel(array).view(np.uint8) for array in model.values())
    return np.concatenate([np.empty(0, np.uint8), *arrays])


def unpack(packed: Vector, like: Model) -> dict[str, Vector]:
    pieces = np.split(packed, np.cumsum([array.nbytes for array in like.values()])[:-1])
    pairs = zip(pieces, like.items(), strict=True)
    return {name: piece.copy().view(a.dtype).reshape(a.shape) for piece, (name, a) in pairs}
