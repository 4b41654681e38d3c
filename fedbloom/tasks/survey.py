"""What the server knows of the clients' data: sizes, labels for a plot, and a checksum."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from fedbloom.tasks import batches
from fedbloom.tasks.data.examples import checksum
from fedbloom.wire import Vector

UNKNOWN = -1  # the size of a client whose data cannot be loaded
PLOTTED_CLIENTS = 100


@dataclass(frozen=True)
class Survey:
    sizes: Vector  # examples of each client, held-out ones included
    labels: list[Vector] | None  # of the first clients' examples, where they are known
    checksum: int


def survey(train_data: Callable[[int], Dataset[Any]], clients: int, test: Any) -> Survey:
    """Survey a user's Datasets by the arrays that they hold, without drawing an example."""
    sizes, labels, sums = np.full(clients, UNKNOWN), [], [checksum(*_contents(test))]
    for client in range(clients):
        data: Any
        try:
            data = train_data(client)
        except Exception:  # noqa: BLE001
            data = None  # the round in which this client fails tells why
        else:
            sizes[client] = batches.count(data)
        sums.append(checksum(*_contents(data)))
        if client < PLOTTED_CLIENTS:
            labels.append(_labels(data))
    known = [found for found in labels if found is not None]
    return Survey(sizes, known if len(known) == len(labels) else None, checksum(sizes, sums))


def _contents(data: Any) -> Iterator[Vector]:
    if isinstance(data, Subset):
        indices = np.asarray(data.indices, np.int64)
        yield from (a[indices] for a in _contents(data.dataset) if len(a) > indices.max(initial=0))
    elif isinstance(data, ConcatDataset):
        for part in data.datasets:
            yield from _contents(part)
    elif data is not None:
        values = data.tensors if isinstance(data, TensorDataset) else vars(data).values()
        for value in values:
            if isinstance(value, Dataset):
                yield from _contents(value)
            elif (array := _as_array(value)) is not None and array.shape[:1] == (len(data),):
                yield array


def _as_array(value: Any) -> Vector | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value
    if isinstance(value, list):
        return np.array([_item_checksum(item) for item in value])
    return None


def _item_checksum(item: Any) -> int:
    if isinstance(item, tuple):
        return checksum([_item_checksum(part) for part in item])
    if isinstance(item, int | float | str):
        return checksum(item)
    array = _as_array(item)
    return 0 if array is None else checksum(array)


def _labels(data: Any) -> Vector | None:
    if isinstance(data, Subset):
        labels = _labels(data.dataset)
        return None if labels is None else labels[np.asarray(data.indices, np.int64)]
    held = [getattr(data, name, None) for name in ("targets", "labels", "y")]
    for value in data.tensors[-1:] if isinstance(data, TensorDataset) else held:
        if isinstance(value, list):
            value = np.array(value) if all(isinstance(item, int) for item in value) else None
        array = _as_array(value)
        if array is not None and array.dtype.kind in "iu" and array.shape == (len(data),):
            return array
    return None
