"""The task that the settings `dataset`, `partition` and `model` describe."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedbloom.settings import Settings
from fedbloom.tasks import models, partitions
from fedbloom.tasks.batches import Batch, Resident
from fedbloom.tasks.data import builtin
from fedbloom.tasks.data.examples import Examples, checksum
from fedbloom.tasks.survey import PLOTTED_CLIENTS, Survey
from fedbloom.tasks.task import Task
from fedbloom.wire import Vector


class Classification(Task):
    # Bounds every control variate. Unclipped, one spike can make SCAFFOLD collapse to chance.
    max_grad_norm = 5.0

    def __init__(self, settings: Settings) -> None:
        self.data = builtin.load(settings.dataset, Path(settings.data_dir).expanduser())
        self.schema, self.classes = self.data.schema, self.data.schema.classes
        self.settings = settings.replace(model=models.choose(settings.model, self.schema))
        owners = partitions.partition(self.data.train.labels, settings)
        self._members = partitions.members(owners, settings.num_clients)

    def model(self) -> nn.Module:
        return models.build(self.settings.model, self.schema)

    def train_data(self, client_id: int) -> Resident:
        noise = self.settings.feature_noise * (client_id + 1) / self.settings.num_clients
        return self._resident(self.data.train, self._members[client_id], noise)

    def test_data(self) -> Resident:
        return self._resident(self.data.test, np.arange(len(self.data.test)), 0.0)

    def survey(self) -> Survey:
        train, test = self.data.train, self.data.test
        return Survey(
            sizes=np.array([len(rows) for rows in self._members]),
            labels=[train.labels[rows] for rows in self._members[:PLOTTED_CLIENTS]],
            checksum=checksum(train.inputs, train.labels, test.inputs, test.labels),
        )

    def _resident(self, examples: Examples, rows: Vector, noise: float) -> Resident:
        def fetch(indices: Tensor) -> Batch:
            chosen = rows[indices.numpy()]
            inputs = self.schema.prepare(examples.inputs[chosen])
            if noise:
                inputs.add_(torch.randn(inputs.shape), alpha=noise)
            return inputs, torch.from_numpy(examples.labels[chosen])

        return Resident(len(rows), fetch)
