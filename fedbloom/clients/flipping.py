"""The client of an attacker who trains on flipped labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from fedbloom.clients.client import TorchClient
from fedbloom.errors import SettingsError
from fedbloom.tasks.batches import Batch, count
from fedbloom.tasks.objective import are_shares, logits
from fedbloom.tasks.workload import Workload

_SAMPLE = 1024  # of examples, which show what the targets are


@dataclass(eq=False, kw_only=True)
class FlippingClient(TorchClient):
    flip: Callable[[Any], Any]

    def _batches(self, epochs: int) -> Iterator[Batch]:
        return (b._replace(targets=self.flip(b.targets)) for b in super()._batches(epochs))


def flip_for(workload: Workload, client: int) -> Callable[[Any], Any]:
    """Of classes, of probabilities or of numbers, whichever the client's targets are."""
    data, schema = workload.train_data(client), workload.task.data_schema
    _, targets = workload.first_batch(data, min(count(data), _SAMPLE))
    if not isinstance(targets, torch.Tensor):
        raise SettingsError("label-flip needs targets that are a tensor. Choose another attack.")
    if schema and schema.label:
        return torch.neg
    if targets.dtype == torch.bool:
        return torch.logical_not
    if not targets.is_floating_point() and (classes := _classes(workload, data)) > 1:
        return lambda y: torch.where((y >= 0) & (y < classes), classes - 1 - y, y)  # or ignored
    if ((targets < 0) | (targets > 1)).any():
        return torch.neg
    return (lambda y: y.flip(1)) if are_shares(targets) else lambda y: 1 - y


def _classes(workload: Workload, data: Dataset[Any]) -> int:
    """1 if the model gives one number for each target."""
    if workload.task.classes:
        return len(workload.task.classes)
    inputs, targets = workload.first_batch(data, 2)
    workload.model.eval()
    with torch.no_grad():
        scores = logits(workload.objective.output(workload.objective.inputs(inputs)))
    if not isinstance(scores, torch.Tensor):
        raise SettingsError("label-flip needs the task's `classes`. List them.")
    return int(scores.numel() // targets.numel())
