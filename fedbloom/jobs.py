"""What fedbloom's own ServerApp and ClientApp tell each other: a job, and the reply to it.

A node gets one message a round for all the clients that it hosts, and answers with their sum.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import BaseModel, TypeAdapter

from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Model, Vector

KEY = "fedbloom.job"
ForSites: TypeAlias = Literal["greet", "survey", "findings", "moments", "finish"]
_CONFIG = "config:"  # before the name of bytes that go as an array, which Flower sends in chunks
_REPLY = TypeAdapter(Reply)


class Job(BaseModel):
    kind: Literal["query", "train", "evaluate", "masks"] | ForSites
    settings: dict[str, Any] = {}
    folder: str = ""  # the run folder; for a site, the name under which it keeps this run's state
    import_path: list[str] = []  # the server's, in a simulation
    round: int = 0
    clients: list[int] = []
    versions: dict[int, int] = {}  # of each client's state
    owns: dict[int, int] = {}  # and of what it keeps for itself
    attackers: list[int] = []  # among `clients`
    work_shares: dict[int, float] = {}
    validating: bool = False  # whether an evaluation is on the validation examples
    # For sites:
    sites: dict[str, str] = {}  # each with its public key
    code: dict[str, str] = {}  # the checksums of the users' modules
    data_schema: dict[str, Any] | None = None  # what they have agreed on
    measured: list[str] = []  # with `windows`: as for `fitting.Moments`
    windows: list[list[float]] = []
    # For secure aggregation:
    party: int | None = None  # the node's number in it
    step: dict[str, Any] = {}  # a later stage, as `masks.Step`
    masked_range: tuple[float, int] = (0, 0)  # the most weight and steps of any node in the round
    noise: float = 0  # the multiplier, if nodes add noise. Then one without a client takes part too
    # What came with it, which the node fills in:
    config: Any = None
    packed: Any = None  # the model

    @property
    def masked(self) -> bool:
        return self.party is not None


def encode(note: Job | Reply) -> str:
    """Without arrays. Unlike pydantic's, this JSON can hold a path that is not UTF-8."""
    return json.dumps(vars(replace(note, parts={}) if isinstance(note, Reply) else note))


def job_in(message: Message) -> Job:
    config: dict[str, Any] = dict(message.content.config_records[KEY])
    arrays = {name: a.numpy() for name, a in message.content.array_records["arrays"].items()}
    came = {"config": config, "packed": arrays.pop("model")}
    config |= {name.removeprefix(_CONFIG): array.tobytes() for name, array in arrays.items()}
    return Job.model_validate(json.loads(config[KEY]) | came)


def reply_in(config: Mapping[str, Any]) -> Reply:
    return replace(_REPLY.validate_python(json.loads(config[KEY])), parts={})


def record(arrays: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def contents(each: Iterable[Job], model: Model, config: Config) -> Iterator[RecordDict]:
    """A message's for each job. They share their arrays."""
    long = {name: value for name, value in config.items() if isinstance(value, bytes)}
    short = {name: value for name, value in config.items() if name not in long}
    arrays = {_CONFIG + name: np.frombuffer(value, np.uint8) for name, value in long.items()}
    shared = record({"model": pack(model), **arrays})
    return (_content(job, shared, short) for job in each)


def answer(message: Message, reply: Reply) -> Message:
    return Message(_content(reply, record(reply.parts), {}), reply_to=message)


def _content(note: Job | Reply, arrays: ArrayRecord, config: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"arrays": arrays, KEY: ConfigRecord({**config, KEY: encode(note)})})


def pack(model: Model) -> Vector:
    """A model as one array of bytes, since Flower's cost grows with the number of arrays."""
    arrays = (np.ravel(array).view(np.uint8) for array in model.values())
    return np.concatenate([np.empty(0, np.uint8), *arrays])


def unpack(packed: Vector, like: Model) -> dict[str, Vector]:
    pieces = np.split(packed, np.cumsum([array.nbytes for array in like.values()])[:-1])
    pairs = zip(pieces, like.items(), strict=True)
    return {name: piece.copy().view(a.dtype).reshape(a.shape) for piece, (name, a) in pairs}
