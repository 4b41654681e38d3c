"""Metrics as sums, so that clients' tallies add up to exactly the pooled result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedbloom.core.wire import Vector
from fedbloom.errors import DataError
from fedbloom.tasks import batches, means, ranks, whole
from fedbloom.tasks.collation import Collate, to_device
from fedbloom.tasks.objective import Objective, are_labels, logits

Extra: TypeAlias = whole.Metrics | None  # further metrics
Sums: TypeAlias = Callable[[Any, Any], Mapping[str, Any]] | None  # as `Target.sums`
EACH = "each."  # in a reply, before the name of a score that it has for each client
_OF_A_ROW = ("client", "examples", "classes", "algorithm", "seed")  # in per-client.csv
_MAX_CONFUSION = 1000  # beyond this only the per-class counts are kept, and there is no AUROC
_MOST_UNRANKED = 2**20
_BATCH_VALUES = 100_000  # input values in an evaluation batch: about what the CPU's cache holds


@dataclass
class Tally:
    """Sums over examples: "count", those of `means` for each averaged metric, and the target's.

    The sums of `ranks` are large, so scores wait in `unranked` until there are many, or `rank`.
    """

    sums: dict[str, Vector] = field(default_factory=dict)
    unranked: list[tuple[Vector, Vector]] = field(default_factory=list)  # scores, and true classes
    _waiting: int = 0

    def add_scores(self, batches: Iterable[tuple[Vector, Vector]]) -> None:
        for scores, true in batches:
            self.unranked.append((scores, true))
            self._waiting += scores.size
            if self._waiting > _MOST_UNRANKED:
                self.rank()

    def rank(self) -> None:
        if self.unranked:
            self.add({"ranks": ranks.sums(*self._joined())})
        self.unranked, self._waiting = [], 0

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0) + np.asarray(value)

    @property
    def count(self) -> int:
        return int(self.sums.get("count", 0))

    @property
    def classes(self) -> int:
        return int(np.size(self.sums.get("hits", ())))

    def form(self, classes: int, ranked: bool) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """The shapes that its sums should have, and those sums that may be undefined."""
        own = [name for name in self.sums if name.startswith("mean.") and name != "mean.loss"]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(["count", "mean.loss", *own], ())
        shapes |= {name: () for name in self.sums if name.startswith("of.")}
        shapes |= {name: (3,) for name in self.sums if name.startswith("term.")}
        if classes:
            shapes |= dict.fromkeys(["hits", "true", "predicted"], (classes,))
        if 0 < classes <= _MAX_CONFUSION:
            shapes["confusion"] = (classes, classes)
            shapes |= {"ranks": ranks.shape(classes)} if ranked else {}
        if "errors" in self.sums:
            shapes["errors"] = (4,)
        return shapes, own

    def scores(self) -> dict[str, float]:
        scores = means.whole(self.sums, self.count)
        if "hits" in self.sums:
            present = self.sums["true"] + self.sums["predicted"] > 0
            scores.setdefault("accuracy", float(self.sums["hits"].sum() / self.sums["true"].sum()))
            scores.setdefault("macro-f1", float(self.per_class()["f1"][present].mean()))
        if (area := self._auroc()) is not None:
            scores.setdefault("auroc", area)
        if "errors" in self.sums:
            squared, absolute, mean, mean_square = (self.sums["errors"] / self.count).tolist()
            scores |= {"rmse": squared**0.5, "mae": absolute}
            if (variance := mean_square - mean**2) > 1e-12 * mean_square:
                scores["r2"] = 1 - squared / variance
        return scores

    def row(self) -> dict[str, float]:
        """The scores, after how many classes its examples have."""
        present = {"classes": int(np.count_nonzero(self.sums["true"]))} if self.classes else {}
        return {
            **present,
            **{f"own-{k}" if k in _OF_A_ROW else k: v for k, v in self.scores().items()},
        }

    def _auroc(self) -> float | None:
        if "ranks" in self.sums:
            self.rank()
            return ranks.auroc(self.sums["ranks"])
        return ranks.exact_auroc(*self._joined()) if self.unranked else None

    def _joined(self) -> list[Vector]:
        return [*map(np.concatenate, zip(*self.unranked, strict=True))]

    def class_names(self, names: Sequence[str]) -> Sequence[str]:
        """Classes are numbered unless `names` has one for each."""
        return names if len(names) == self.classes else [*map(str, range(self.classes))]

    def class_table(self, names: Sequence[str]) -> list[tuple[Any, ...]]:
        """With its header."""
        table = self.per_class()
        columns = (column.tolist() for column in table.values())
        return [("class", *table), *zip(self.class_names(names), *columns, strict=True)]

    def per_class(self) -> dict[str, Vector]:
        hits, true, predicted = (self.sums[name] for name in ("hits", "true", "predicted"))
        return {
            "precision": hits / np.maximum(predicted, 1),
            "recall": hits / np.maximum(true, 1),
            "f1": 2 * hits / np.maximum(true + predicted, 1),
            "examples": true,
        }


class Scored(NamedTuple):
    """A stretch of batches."""

    tally: Tally
    by_batch: dict[str, list[means.BatchMean]]
    kept: list[whole.Kept | None]


def batch_starts(data: Dataset[Any], collate: Collate | None, largest: int) -> range:
    if not (count := batches.count(data)):
        return range(0)
    inputs, _ = batches.fetcher(data, collate)(torch.arange(1))
    values = inputs.numel() if torch.is_tensor(inputs) else 0
    return range(0, count, min(max(_BATCH_VALUES // values, 8), largest) if values else largest)


def evaluate(
    objective: Objective,
    data: Dataset[Any] | DataLoader[Any],
    collate: Collate | None,
    largest: int,
    extra: Extra = None,
) -> Tally:
    if isinstance(data, DataLoader):
        return total([score(objective, batches.Loaded(data, collate), extra)])
    starts = batch_starts(data, collate, largest)
    return total([score(objective, batches.in_order(data, starts, collate), extra)])


def total(stretches: Iterable[Scored], extra: Extra = None) -> Tally:
    tally, found, kept = Tally(), defaultdict[str, list[means.BatchMean]](list), []
    for stretch in stretches:
        tally.add(stretch.tally.sums)
        tally.add_scores(stretch.tally.unranked)
        kept += stretch.kept
        for name, batch_means in stretch.by_batch.items():
            found[name] += batch_means
    if extra:
        found |= whole.joined(extra, kept)
    for name in found:
        tally.add(means.sums(name, found[name]))
    return tally


@torch.no_grad()
def score(
    objective: Objective,
    stream: Iterable[batches.Batch],
    extra: Extra,
    sums: Sums = None,
    examples: int = 0,
) -> Scored:
    """The stream is a stretch of a set with that many `examples`."""
    objective.model.eval()
    tally, found, kept = Tally(), defaultdict[str, list[means.BatchMean]](list), []
    for *pair, size in stream:
        inputs, targets = to_device(pair, objective.device)
        inputs, watch = objective.inputs(inputs, targets), means.Watch()
        # A model that is given the labels computes the loss itself.
        with watch if isinstance(inputs, Mapping) and "labels" in inputs else nullcontext():
            output = objective.output(inputs)
        own = whole.measured(extra, output, targets, size) if extra else {}
        if "loss" in own:
            raise DataError("The task's metric 'loss' needs another name.")
        for name, mean in own.items():
            found[name].append(mean)
        kept.append(
            whole.kept(output, targets, own, size, examples) if extra and examples else None
        )
        loss = partial(objective.loss, output, targets)
        repeatable = not watch.terms
        with watch:
            value = loss()
        found["loss"].append(
            means.BatchMean.of(size, value, watch.terms, loss if repeatable else None)
        )
        tally.add({"count": size, **(sums(output, targets) if sums else {})})
        scores = logits(output)
        scored = torch.is_tensor(scores) and scores.ndim == 2 and scores.shape[1] > 1
        if scored and are_labels(targets) and len(targets) == len(scores):
            _count_classes(tally, scores, targets)
    return Scored(tally, dict(found), kept)


def _count_classes(tally: Tally, output: Tensor, targets: Tensor) -> None:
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
        tally.add_scores([(output.detach().float().cpu().numpy()[counted], true)])
    tally.add(counts)
