"""What the server knows of the clients' data: sizes, labels for a plot, and a checksum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from fedbloom.core.wire import Vector
from fedbloom.data.examples import checksum
from fedbloom.errors import DataError
from fedbloom.tasks import batches

UNKNOWN = -1  # the size of a client whose data cannot be loaded
PLOTTED_CLIENTS = 100


@dataclass(frozen=True)
class Survey:
    sizes: Vector  # examples of each client, held-out ones included
    labels: list[Vector] | None  # of the first clients' examples, where they are known
    checksum: int
    held_out: Vector | None = None  # by each client, where the task splits them itself
    scored: Vector | None = None  # whether each holds out enough to send its scores
    patients: Vector | None = None  # that each site trains on
    validation: Vector | None = None  # as `held_out` and `scored`, for the validation examples
    validated: Vector | None = None
    test_checksum: int = 0  # of which examples the test set has


def survey(
    train_data: Callable[[int], Dataset[Any]],
    clients: int,
    test: Any,
    drawn_anew: Callable[[], Any] | None = None,
) -> Survey:
    """Survey a user's Datasets by the arrays that they hold, without drawing an example.

    `drawn_anew` gives the test set under other random numbers.
    """
    reader = _Reader()
    sizes, labels, sums = np.full(clients, UNKNOWN), [], [reader.checksum(test)]
    for client in range(clients):
        data: Any
        try:
            data = train_data(client)
        except Exception:  # noqa: BLE001
            data = None  # the round in which this client fails tells why
        else:
            sizes[client] = batches.count(data)
        sums.append(reader.checksum(data))
        if drawn_anew and (shared := reader.in_both(data, test)):
            if not np.array_equal(_rows(drawn_anew())[1], _rows(test)[1]):
                raise DataError(
                    f"Client {client} trains on {shared:,} examples of the test set, since each "
                    "call has other random numbers. Draw the split once, in the task's __init__."
                )
            drawn_anew = None  # no accident
        if client < PLOTTED_CLIENTS:
            labels.append(_labels(data))
    known = [found for found in labels if found is not None]
    plotted = known if len(known) == len(labels) else None
    return Survey(sizes, plotted, checksum(sizes, sums), test_checksum=sums[0])


class _Reader:
    """Remembers the last few things that it read, since clients often share one large set."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[Any, int]] = {}

    def checksum(self, value: Any) -> int:
        entry = self._recent.pop(id(value), None) or (value, self._read(value))
        self._recent[id(value)] = entry
        if len(self._recent) > 16:
            del self._recent[next(iter(self._recent))]
        return entry[1]

    def in_both(self, data: Any, test: Any) -> int:
        """How many examples two Subsets of one Dataset share."""
        if not (isinstance(data, Subset) and isinstance(test, Subset)):
            return 0
        (ours, rows), (theirs, tested) = _rows(data), _rows(test)
        alike = type(ours) is type(theirs) and batches.count(ours) == batches.count(theirs)
        same = ours is theirs or (alike and 0 != self.checksum(ours) == self.checksum(theirs))
        return int(np.isin(rows, tested).sum()) if same else 0

    def _read(self, value: Any) -> int:
        if isinstance(value, Subset):
            return checksum(self.checksum(value.dataset), np.asarray(value.indices, np.int64))
        if isinstance(value, ConcatDataset):
            return checksum([self.checksum(part) for part in value.datasets])
        if not isinstance(value, Dataset):
            return _checksum(value)
        # Numbers and lists of another length are left out: they are counters and caches.
        held = [
            item
            for item in vars(value).values()
            if isinstance(item, Dataset | torch.Tensor | np.ndarray | tuple | dict)
            or (isinstance(item, list) and len(item) == batches.count(value))
        ]
        return checksum([self.checksum(item) for item in held])


def _rows(data: Any) -> tuple[Any, Vector]:
    """The Dataset inside any Subsets, and which of its examples these have."""
    if not isinstance(data, Subset):
        return data, np.arange(batches.count(data))
    inner, rows = _rows(data.dataset)
    return inner, rows[np.asarray(data.indices, np.int64)]


def _as_array(value: Any) -> Vector | None:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value if isinstance(value, np.ndarray) and not value.dtype.hasobject else None


def _checksum(value: Any) -> int:
    if isinstance(value, dict):
        value = [item for item in value.values() if _as_array(item) is not None]
    if isinstance(value, tuple | list):
        return checksum([_checksum(item) for item in value])
    array = value if isinstance(value, float | str | np.generic) else _as_array(value)
    array = str(value) if isinstance(value, int) else array  # it may exceed 64 bits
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
