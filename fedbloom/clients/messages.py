"""Reads and answers a message of Flower's Message API in the terms of a `NumPyClient`."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedbloom.core import wire
from fedbloom.core.wire import Vector

NAMES = wire.PREFIX + "names"  # in a config: the arrays' names, one a line


def read(message: Message) -> tuple[list[Vector], dict[str, Any]]:
    record = next(iter(message.content.array_records.values()))
    config = {k: v for r in message.content.config_records.values() for k, v in r.items()}
    return record.to_numpy_ndarrays(), {**config, NAMES: "\n".join(record)}


def names_in(config: Mapping[str, Any]) -> list[str]:
    return str(config.get(NAMES, "")).splitlines()


def answer(
    message: Message, arrays: Sequence[Vector] | None, count: int, metrics: Mapping[str, Any]
) -> Message:
    configs = message.content.config_records.values()
    key = next((str(c[wire.COUNT_KEY]) for c in configs if wire.COUNT_KEY in c), "num-examples")
    notes = {k: v for k, v in metrics.items() if k.startswith(wire.PREFIX)}
    numbers = {k: v for k, v in metrics.items() if k not in notes}
    content = RecordDict({"metrics": MetricRecord({**numbers, key: count})})
    if notes:
        content[wire.RECORD] = ConfigRecord(notes)
    if arrays is not None:
        key, sent = next(iter(message.content.array_records.items()))
        names = notes[wire.PARTS].split(",") if notes else list(sent)
        content[key] = ArrayRecord({n: Array(a) for n, a in zip(names, arrays, strict=True)})
    return Message(content, reply_to=message)
