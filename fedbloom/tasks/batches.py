"""Draws batches from a Dataset: by indexing where it is tensors, else example by example."""

import copy
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from fedbloom.data.examples import row_major
from fedbloom.errors import DataError
from fedbloom.tasks.collation import Collate, Pair, as_pair, stack


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    size: int  # the examples that went into it, which neither of the other two need show


@dataclass(frozen=True)
class Resident(Dataset[Pair]):
    """A Dataset that makes a whole batch from a tensor of indices."""

    size: int
    fetch: Callable[[Tensor], Pair]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Pair:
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


def fetcher(data: Dataset[Any], collate: Collate | None = None) -> Callable[[Tensor], Pair]:
    # Exact types only: a subclass may transform its examples in `__getitem__`.
    if type(data) is Subset:
        inner = fetcher(data.dataset, collate)
        chosen = torch.as_tensor(data.indices, dtype=torch.int64)
        return lambda indices: inner(chosen[indices])
    if not collate and isinstance(data, Resident):
        return data.fetch
    if not collate and type(data) is TensorDataset and len(data.tensors) == 2:
        inputs, targets = data.tensors
        return lambda indices: (row_major(inputs[indices]), row_major(targets[indices]))
    return lambda indices: as_pair((collate or stack)([data[i] for i in indices.tolist()]))


def in_order(
    data: Dataset[Any] | DataLoader[Any], batch_size: int, collate: Collate | None
) -> Iterator[Batch]:
    if isinstance(data, DataLoader):
        yield from Loaded(data, collate)
    elif size := count(data):
        fetch = fetcher(data, collate)
        for indices in torch.arange(size).split(batch_size):
            yield Batch(*fetch(indices), len(indices))


class Loaded:
    """An epoch of a DataLoader's batches. A copy of it counts the examples as it collates them."""

    def __init__(self, loader: DataLoader[Any], collate: Collate | None) -> None:
        loader = vars(loader).get("base_dataloader", loader)  # from inside Accelerate's
        own = stack if loader.collate_fn is default_collate else loader.collate_fn
        self._loader = copy.copy(loader)
        self._loader._iterator = None  # persistent workers would go on with the old `collate_fn`
        self._loader.collate_fn = partial(_counted, collate or own, loader.batch_sampler is None)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        yield from self._loader


def _counted(collate: Collate, ready_made: bool, examples: Any) -> Batch:
    inputs, targets = as_pair(collate(examples))
    if not ready_made:
        return Batch(inputs, targets, len(examples))
    # Under `batch_size=None` the Dataset's items are whole batches, or else single examples.
    return Batch(inputs, targets, len(inputs) if isinstance(inputs, Tensor) else 1)


class Shuffled:
    """An epoch of batches, in a new order each time.

    With `no_singles`, a last batch of one example joins the one before, as BatchNorm needs.
    """

    def __init__(
        self, data: Dataset[Any], batch_size: int, collate: Collate | None, no_singles: bool
    ) -> None:
        self._fetch, self._count = fetcher(data, collate), len(cast(Sized, data))
        # Small batches are fetched several at a time, since a fetch costs as much as their step.
        sliceable = isinstance(data, Resident) and not collate
        self._together = max(1, 64 // batch_size) if sliceable else 1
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
                yield Batch(inputs, targets, sizes[0])
            else:
                pieces = inputs.split_with_sizes(sizes), targets.split_with_sizes(sizes)
                yield from map(Batch, *pieces, sizes)
