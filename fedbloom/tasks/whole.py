"""A task's own metrics on a whole set at once, since an AUC or a root is no mean over batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fedbloom.tasks import means

Metrics: TypeAlias = Callable[[Any, Any], Mapping[str, Any]]
Kept: TypeAlias = tuple[Tensor, Tensor] | None  # a batch's output and targets
_MOST_VALUES = 2**26


def measured(metrics: Metrics, output: Any, targets: Any, size: int) -> dict[str, means.BatchMean]:
    with means.Watch() as seen:
        found = dict(metrics(output, targets))
    return {name: means.BatchMean.of(size, value, seen.terms) for name, value in found.items()}


def kept(output: Any, targets: Any, size: int, examples: int) -> Kept:
    """If both have a row for each example, and those of all `examples` are few enough."""
    if not all(torch.is_tensor(x) and x.shape[:1] == (size,) for x in (output, targets)):
        return None
    fits = (output.numel() + targets.numel()) * examples <= _MOST_VALUES * size
    return (output.clone(), targets.clone()) if fits else None


@torch.no_grad()
def joined(
    metrics: Metrics, batches: Sequence[Kept], by_batch: Mapping[str, list[means.BatchMean]]
) -> dict[str, list[means.BatchMean]]:
    """Each metric that can be had of all the batches as one.

    One that reads more than its arguments, such as what `forward` has stored, cannot. It shows by
    giving another value for the first batch now.
    """
    pairs = [pair for pair in batches if pair]
    if len(pairs) == len(batches) > 1:
        with suppress(Exception):  # as for batches that are padded to different lengths
            first = measured(metrics, *pairs[0], len(pairs[0][0]))
            output, targets = (torch.cat(parts) for parts in zip(*pairs, strict=True))
            return {
                name: [mean]
                for name, mean in measured(metrics, output, targets, len(output)).items()
                if repr(first[name].value) == repr(by_batch[name][0].value)  # NaN equals itself
            }
    return {}
