"""Draws batches from a Dataset: by indexing where it is tensors, else example by example."""

from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from fedbloom.errors import DataError

Batch: TypeAlias = tuple[Any, Any]
_TARGET_KEYS = ("label", "labels", "target", "y")


@dataclass(frozen=True)
class Resident(Dataset[Batch]):
    """A Dataset that makes a whole batch from a tensor of indices."""

    size: int
    fetch: Callable[[Tensor], Batch]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Batch:
        inputs, targets = self.fetch(torch.tensor([range(self.size)[index]]))
        return inputs[0], targets[0]


def count(data: Dataset[Any] | DataLoader[Any]) -> int:
    """The number of examples. A DataLoader's sampler may cover only a part of its Dataset."""
    source: Any = data
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", None)
        source = sampler if isinstance(sampler, Sized) else data.dataset
    if not isinstance(source, Sized):
        raise DataError(f"A {type(source).__name__} has no length: use a map-style Dataset.")
    return len(source)


def as_pair(batch: Any) -> Batch:
    """(inputs, targets), also from a mapping such as {"img": ..., "label": ...}."""
    if isinstance(batch, Mapping) and len(batch) == 2:
        first, second = batch
        if second in _TARGET_KEYS:
            return batch[first], batch[second]
        if first in _TARGET_KEYS:
            return batch[second], batch[first]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    raise DataError(f"Each example must be a pair (input, target), not a {type(batch).__name__}.")


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(to_device(item, device) for item in value)
    return value


def fetcher(data: Dataset[Any]) -> Callable[[Tensor], Batch]:
    # Exact types only: a subclass may transform its examples in `__getitem__`.
    if isinstance(data, Resident):
        return data.fetch
    if type(data) is TensorDataset and len(data.tensors) == 2:
        inputs, targets = data.tensors
        return lambda indices: (inputs[indices], targets[indices])
    if type(data) is Subset:
        inner, chosen = fetcher(data.dataset), torch.as_tensor(data.indices, dtype=torch.int64)
        return lambda indices: inner(chosen[indices])
    return lambda indices: as_pair(default_collate([data[i] for i in indices.tolist()]))


def in_order(data: Dataset[Any] | DataLoader[Any], batch_size: int) -> Iterator[Batch]:
    if isinstance(data, DataLoader):
        yield from map(as_pair, data)
    elif size := count(data):
        yield from map(fetcher(data), torch.arange(size).split(batch_size))


class Shuffled:
    """An epoch of batches, in a new order each time.

    With `no_singles`, a last batch of one example joins the one before, as BatchNorm needs.
    """

    def __init__(self, data: Dataset[Any], batch_size: int, no_singles: bool) -> None:
        self._fetch, self._count = fetcher(data), len(cast(Sized, data))
        # Small batches are fetched several at a time, since a fetch costs as much as their step.
        self._together = max(1, 64 // batch_size) if isinstance(data, Resident) else 1
        full, rest = divmod(self._count, batch_size)
        self._sizes = [batch_size] * full + [rest] * (rest > 0)
        if no_singles and rest == 1 and full:
            self._sizes[-2:] = [batch_size + 1]

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(self._count)
        for first in range(0, len(self._sizes), self._together):
            sizes = self._sizes[first : first + self._together]
            inputs, targets = self._fetch(order[: sum(sizes)])
            order = order[sum(sizes) :]
            if len(sizes) == 1:
                yield inputs, targets
            else:
                yield from zip(
                    inputs.split_with_sizes(sizes), targets.split_with_sizes(sizes), strict=True
                )
