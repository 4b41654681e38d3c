"""The client of an attacker who trains on flipped labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fedbloom.clients.client import TorchClient
from fedbloom.errors import SettingsError
from fedbloom.tasks.batches import Batch
from fedbloom.tasks.objective import logits
from fedbloom.tasks.workload import Workload


@dataclass(eq=False, kw_only=True)
class FlippingClient(TorchClient):
    flip: Callable[[Any], Any]

    def _batches(self, epochs: int) -> Iterator[Batch]:
        return (b._replace(targets=self.flip(b.targets)) for b in super()._batches(epochs))


def flip_for(workload: Workload, client: int) -> Callable[[Any], Any]:
    """A class y becomes C - 1 - y, as do its probabilities. A number changes its sign."""
    inputs, targets = workload.first_batch(workload.train_data(client), 2)
    if not isinstance(targets, torch.Tensor):
        raise SettingsError("label-flip needs targets that are a tensor. Choose another attack.")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        if workload.cross_entropy:
            return lambda y: y.flip(1)
        binary = not workload.task.data_schema and ((targets == 0) | (targets == 1)).all()
        return (lambda y: (y == 0).to(y.dtype)) if binary else torch.neg
    if not (classes := len(workload.task.classes)):
        workload.model.eval()
        with torch.no_grad():
            scores = logits(workload.objective.output(workload.objective.inputs(inputs)))
        if not (isinstance(scores, torch.Tensor) and scores.ndim > 1):
            raise SettingsError("label-flip needs the task's `classes`. List them.")
        last = scores.shape[:-1] == targets.shape  # as the logits of tokens have them
        classes = max(2, scores.shape[-1 if last else 1])
    return lambda y: torch.where((y >= 0) & (y < classes), classes - 1 - y, y)  # others are ignored
