"""Metrics as sums, so that clients' tallies add up to exactly the pooled result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedbloom.core.wire import Vector
from fedbloom.errors import DataError
from fedbloom.tasks import batches

_MAX_CONFUSION = 1000  # beyond this only the per-class counts are kept
_BATCH_VALUES = 100_000  # input values in an evaluation batch: about what the CPU's cache holds


@dataclass
class Tally:
    """Sums over examples: "count", a "mean.NAME" for each averaged metric, and class counts."""

    sums: dict[str, Vector] = field(default_factory=dict)

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(value)

    @property
    def count(self) -> int:
        return int(self.sums.get("count", 0))

    @property
    def classes(self) -> int:
        return int(np.size(self.sums.get("hits", ())))

    def form(self, classes: int) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """The shapes that its sums should have, and those sums that may be undefined."""
        own = [name for name in self.sums if name.startswith("mean.") and name != "mean.loss"]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["count", "mean.loss", *own], ())
        if classes:
            shapes |= dict.fromkeys(["hits", "true", "predicted"], (classes,))
        if 0 < classes <= _MAX_CONFUSION:
            shapes["confusion"] = (classes, classes)
        return shapes, own

    def scores(self) -> dict[str, float]:
        means = {k: v for k, v in self.sums.items() if k.startswith("mean.")}
        scores = {k.removeprefix("mean."): float(v) / self.count for k, v in means.items()}
        if "hits" in self.sums:
            present = self.sums["true"] + self.sums["predicted"] > 0
            scores.setdefault("accuracy", float(self.sums["hits"].sum() / self.sums["true"].sum()))
            scores.setdefault("macro-f1", float(self.per_class()["f1"][present].mean()))
        return scores

    def per_class(self) -> dict[str, Vector]:
        hits, true, predicted = (self.sums[name] for name in ("hits", "true", "predicted"))
        return {
            "precision": hits / np.maximum(predicted, 1),
            "recall": hits / np.maximum(true, 1),
            "f1": 2 * hits / np.maximum(true + predicted, 1),
            "examples": true,
        }


def are_labels(targets: Any) -> bool:
    """Whether a batch's targets are class numbers."""
    flat = isinstance(targets, Tensor) and targets.ndim == 1
    return flat and not (targets.is_floating_point() or targets.dtype == torch.bool)


def _batch_size(data: Dataset[Any] | DataLoader[Any], largest: int) -> int:
    if isinstance(data, DataLoader) or not batches.count(data):
        return 1
    inputs, _ = batches.as_pair(data[0])
    fitting = max(_BATCH_VALUES // inputs.numel(), 8) if torch.is_tensor(inputs) else largest
    return min(fitting, largest)


@torch.no_grad()
def evaluate(
    model: nn.Module,
    data: Dataset[Any] | DataLoader[Any],
    loss_fn: Callable[[Any, Any], Tensor],
    largest_batch: int,
    extra: Callable[[Any, Any], Mapping[str, float | Tensor]] | None = None,
) -> Tally:
    model.eval()
    device, tally = next(model.parameters()).device, Tally()
    for batch in batches.in_order(data, _batch_size(data, largest_batch)):
        inputs, targets = batches.to_device(batch, device)
        output = model(inputs)
        means = dict(extra(output, targets)) if extra else {}
        if "loss" in means:
            raise DataError("The task's metric 'loss' needs another name.")
        means["loss"] = loss_fn(output, targets)
        tally.add({"count": len(targets)})
        for name, value in means.items():
            mean = torch.as_tensor(value).cpu().double().mean().item()
            tally.add({f"mean.{name}": mean * len(targets)})
        if are_labels(targets) and torch.is_tensor(output) and output.shape[1:2] > (1,):
            tally.add(_class_counts(output, targets))
    return tally


def _class_counts(output: Tensor, targets: Tensor) -> dict[str, Vector]:
    classes = output.shape[1]
    true, predicted = targets.cpu().numpy().astype(np.int64), output.argmax(1).cpu().numpy()
    counted = (true >= 0) & (true < classes)  # a loss may have an `ignore_index`
    true, predicted = true[counted], predicted[counted]
    counts = {
        "hits": np.bincount(true[true == predicted], minlength=classes),
        "true": np.bincount(true, minlength=classes),
        "predicted": np.bincount(predicted, minlength=classes),
    }
    if classes <= _MAX_CONFUSION:
        pairs = np.bincount(true * classes + predicted, minlength=classes**2)
        counts["confusion"] = pairs.reshape(classes, classes)
    return counts
