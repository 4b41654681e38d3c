"""A task's own metrics on a whole set at once, since an AUC or a root is no mean over batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import _pytree as trees

from fedbloom.tasks import means

Metrics: TypeAlias = Callable[[Any, Any], Mapping[str, Any]]
Measured: TypeAlias = dict[str, means.BatchMean]
_MOST_VALUES = 2**26


class Kept(NamedTuple):
    """A batch."""

    pair: Any  # its output and targets
    size: int
    values: dict[str, str]  # of its metrics, as text, in which NaN equals itself


def measured(metrics: Metrics, output: Any, targets: Any, size: int) -> Measured:
    with means.Watch() as seen:
        found = dict(metrics(output, targets))
    return {name: means.BatchMean.of(size, value, seen.terms) for name, value in found.items()}


def kept(output: Any, targets: Any, found: Measured, size: int, examples: int) -> Kept | None:
    """If all their tensors have a row for each example, and those of all `examples` fit."""
    leaves = trees.tree_leaves((output, targets))
    if not all(torch.is_tensor(leaf) and leaf.shape[:1] == (size,) for leaf in leaves):
        return None
    if sum(leaf.numel() for leaf in leaves) * examples > _MOST_VALUES * size:
        return None
    return Kept(trees.tree_map(torch.clone, (output, targets)), size, _values(found))


@torch.no_grad()
def joined(metrics: Metrics, batches: Sequence[Kept | None]) -> dict[str, list[means.BatchMean]]:
    """Each metric that can be had of all the batches as one.

    One that reads more than its arguments, such as what `forward` has stored, cannot. It shows by
    giving another value for the first batch now.
    """
    known = [batch for batch in batches if batch]
    if len(known) == len(batches) > 1:
        with suppress(Exception):  # as for batches that are padded to different lengths
            (output, targets), size, then = known[0]
            now = _values(measured(metrics, output, targets, size))
            output, targets = trees.tree_map(lambda *x: torch.cat(x), *(b.pair for b in known))
            found = measured(metrics, output, targets, sum(batch.size for batch in known))
            return {name: [mean] for name, mean in found.items() if now.get(name) == then.get(name)}
    return {}


def _values(found: Measured) -> dict[str, str]:
    return {name: repr(mean.value) for name, mean in found.items()}
