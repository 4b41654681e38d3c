"""The tasks that settings describe: what they share, and the one for a data set and a partition."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedbloom.core.wire import Vector
from fedbloom.data import builtin, hub, own, partitions
from fedbloom.data.examples import Data, Examples, Schema, checksum, row_major
from fedbloom.errors import SettingsError
from fedbloom.models import named, pretrained
from fedbloom.settings import DATASETS, DEFAULTS, SITES, Settings
from fedbloom.tasks.batches import Resident
from fedbloom.tasks.collation import Pair
from fedbloom.tasks.survey import PLOTTED_CLIENTS, Survey
from fedbloom.tasks.task import Task


class BuiltInTask(Task):
    # Bounds every control variate. Unclipped, one spike can make SCAFFOLD collapse to chance.
    max_grad_norm = 5.0
    evaluation_batch_size = 1024
    data_schema: Schema

    def __init__(self, settings: Settings, schema: Schema) -> None:
        """`schema` is as `named.fit` gives it."""
        self.settings = settings.replace(model=named.choose(settings, schema))
        self.data_schema, self.classes = schema, schema.classes
        if settings.augment and not schema.images:
            raise SettingsError("augment crops and flips images, but the data is a table.")
        if settings.augment:
            vars(self)["augment"] = crop_and_flip

    def model(self) -> nn.Module:
        model = named.build(self.settings, self.data_schema)
        if self.settings.weights:
            pretrained.load(model, self._weights, self.settings.weights, self.data_schema)
        if self.settings.freeze:
            pretrained.freeze(model, self.data_schema)
        return model

    def with_noise(self, inputs: Tensor, client: int) -> Tensor:
        if deviation := self.settings.feature_noise * (client + 1) / self.settings.num_clients:
            return inputs + deviation * torch.randn(inputs.shape, device=inputs.device)
        return inputs

    @cached_property
    def _weights(self) -> dict[str, Any]:
        with torch.random.fork_rng([]):  # the same draws follow whether or not this is cached
            return pretrained.read(self.settings)


def crop_and_flip(images: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half of them, in one gather."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    padded = nn.functional.pad(images, [pad] * 4)
    rows = torch.arange(height) + torch.randint(2 * pad + 1, (count, 1))
    columns = torch.arange(width) + torch.randint(2 * pad + 1, (count, 1))
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    picked = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return row_major(picked.permute(0, 3, 1, 2))


class Classification(BuiltInTask):
    def __init__(self, settings: Settings, data: Data, members: list[Vector]) -> None:
        """`members` are each client's examples among `data.train`."""
        super().__init__(settings, data.schema)
        self.data, self.members = data, members
        self._stores: dict[int, Vector | Tensor] = {}

    @classmethod
    def load(cls, settings: Settings, stored: Schema | None = None) -> Self:
        if settings.dataset == SITES:
            raise SettingsError("This run's data is at its sites: use `fedbloom deploy start`.")
        if settings.dataset in DATASETS:
            data = builtin.load(settings.dataset, Path(settings.data_dir).expanduser())
        else:
            data = own.load(settings, named.decoding_size(settings, stored))
        data = own.with_schema(data, named.fit(data.schema, settings, stored))
        if ":" in settings.partition:
            members = hub.partition(data, settings)
        elif settings.partition != "natural":
            owners = partitions.partition(data.train.labels, settings)
            members = partitions.members(owners, settings.num_clients)
        elif data.owners is None:
            raise SettingsError("The natural partition needs a table with a client-column.")
        else:
            members = partitions.members(data.owners, len(data.schema.clients))
        if settings.num_clients not in (len(members), DEFAULTS["num-clients"]):
            raise SettingsError(
                f"num-clients is {settings.num_clients}, but the partition makes {len(members)}."
            )
        return cls(settings.replace(num_clients=len(members)), data, members)

    def train_data(self, client_id: int) -> Resident:
        return self._resident(self.data.train.take(self.members[client_id]), client_id)

    def test_data(self) -> Resident:
        return self._resident(self.data.test, None)

    def survey_data(self) -> Survey:
        train, test, s = self.data.train, self.data.test, self.data_schema
        inputs = [*s.shape, *s.mean, *s.std, train.checksum, test.checksum, len(test)]
        return Survey(
            sizes=np.array([len(rows) for rows in self.members]),
            labels=[train.labels[rows] for rows in self.members[:PLOTTED_CLIENTS]],
            checksum=checksum(np.array(inputs, np.float32), inputs[-3:], *self.members),
        )

    def _resident(self, examples: Examples, client: int | None) -> Resident:
        store = self._store(examples.inputs)

        def fetch(indices: Tensor) -> Pair:
            chosen = indices.numpy()
            inputs = self.data_schema.prepare(store[examples.rows[chosen]])
            if client is not None:
                inputs = self.with_noise(inputs, client)
            return inputs, torch.from_numpy(examples.labels[chosen])

        return Resident(len(examples), fetch)

    def _store(self, inputs: Vector) -> Vector | Tensor:
        """On the GPU, if the run is and there is ample room; else where it is."""
        if id(inputs) not in self._stores:
            device = torch.device(self.settings.device)
            fits = device.type == "cuda" and 4 * inputs.nbytes < torch.cuda.mem_get_info(device)[0]
            self._stores[id(inputs)] = torch.tensor(inputs, device=device) if fits else inputs
        return self._stores[id(inputs)]
