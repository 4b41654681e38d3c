"""Draws batches from a Dataset: by indexing where it is tensors, else example by example."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from fedbloom.data.schema import row_major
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


def joined(parts: Sequence[Dataset[Any]], collate: Collate | None) -> Dataset[Any]:
    """One after the other. Tensors are joined once, so that a batch is again one look-up."""
    whole = ConcatDataset[Any](parts)
    if collate or not all(map(_is_resident, parts)):
        return whole
    if 4 * len(whole) * whole[0][0].nbytes > psutil.virtual_memory().available:
        return whole
    inputs, targets = zip(*(fetcher(p)(torch.arange(count(p))) for p in parts), strict=True)
    return TensorDataset(torch.cat(inputs), torch.cat(targets))


def _is_resident(data: Dataset[Any]) -> bool:
    if type(data) is Subset:
        return _is_resident(data.dataset)
    return isinstance(data, Resident) or (type(data) is TensorDataset and len(data.tensors) == 2)


def in_order(data: Dataset[Any], starts: range, collate: Collate | None) -> Iterator[Batch]:
    fetch, size = fetcher(data, collate), count(data)
    for start in starts:
        end = min(start + starts.step, size)
        yield Batch(*fetch(torch.arange(start, end)), end - start)


class Loaded:
    """An epoch of a DataLoader's batches. A copy of it notes how many indices it draws for each."""

    def __init__(self, loader: DataLoader[Any], collate: Collate | None) -> None:
        self._loader = copy.copy(vars(loader).get("base_dataloader", loader))  # as in Accelerate's
        self._drawn: deque[int] = deque()
        parts = vars(self._loader)  # it lets no sampler be set
        parts["_iterator"] = None  # persistent workers would go on with the original's parts
        if collate or parts.get("collate_fn") is default_collate:
            parts["collate_fn"] = collate or stack
        name = "sampler" if parts.get("batch_sampler") is None else "batch_sampler"
        if name in parts and not isinstance(parts["dataset"], IterableDataset):
            parts[name] = _Noted(parts[name], self._drawn)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        self._drawn.clear()
        for inputs, targets in map(as_pair, self._loader):
            yield Batch(inputs, targets, self._drawn.popleft() if self._drawn else _rows(inputs))


@dataclass
class _Noted:
    sampler: Any
    sizes: deque[int]

    def __iter__(self) -> Iterator[Any]:
        for indices in self.sampler:
            if np.ndim(indices):
                self.sizes.append(len(indices))
            yield indices

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)


def _rows(inputs: Any) -> int:
    """Of a batch that a stream or a Dataset made by itself: nothing else tells its size."""
    if isinstance(inputs, Mapping | tuple | list):
        return _rows(next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs)))
    return len(inputs) if isinstance(inputs, Tensor) and inputs.ndim else 1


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
