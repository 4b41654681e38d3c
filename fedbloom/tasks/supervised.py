"""The tasks that settings describe: what they share, and the one for a data set and a partition."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedbloom.core.wire import Vector
from fedbloom.data import builtin, own, partitions
from fedbloom.data.examples import Data, Examples, Split, checksum
from fedbloom.data.groups import Groups
from fedbloom.data.schema import Schema, row_major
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


class Supervised(BuiltInTask):
    def __init__(self, settings: Settings, data: Data) -> None:
        super().__init__(settings, data.schema)
        self.data, self.data_account, self.by_site = data, data.account, data.by_site
        self._stores: dict[int, Vector | Tensor] = {}

    @classmethod
    def load(cls, settings: Settings, stored: Schema | None = None) -> Self:
        if settings.dataset == SITES:
            raise SettingsError("This run's data is at its sites: use `fedbloom deploy start`.")
        fit = partial(named.fit, settings=settings, stored=stored)
        if settings.dataset in DATASETS:
            data = builtin.load(settings.dataset, Path(settings.data_dir).expanduser())
            singles = Groups.singles(len(data.train))
            members = partitions.deal(data.train.labels, singles, None, settings)
            data = replace(data, schema=fit(data.schema), members=members)
        else:
            size = named.decoding_size(settings, stored)
            earlier = None if stored else pretrained.earlier_schema(settings.weights)
            data, settings = own.load(settings, size, stored, fit, earlier)
        if settings.num_clients not in (clients := len(data.members), DEFAULTS["num-clients"]):
            raise SettingsError(
                f"num-clients is {settings.num_clients}, but the partition makes {clients}."
            )
        return cls(settings.replace(num_clients=clients), data)

    def holdout_split(self, client_id: int) -> Split | None:
        return self.data.splits[client_id] if self.data.splits else None

    def patients(self, client_id: int) -> Vector | None:
        return self.data.patients[client_id] if self.data.patients else None

    def train_data(self, client_id: int) -> Resident:
        return self._resident(self.data.train.take(self.data.members[client_id]), client_id)

    def test_data(self) -> Resident:
        return self._resident(self.data.test, None)

    def survey_data(self) -> Survey:
        train, test, members, s = (
            self.data.train,
            self.data.test,
            self.data.members,
            self.data_schema,
        )
        inputs = [*s.shape, *s.mean, *s.std, train.checksum, test.checksum, len(test)]
        splits = [split.held for split in self.data.splits]
        validation = [split.validation for split in self.data.splits]
        with np.errstate(over="ignore"):
            total = checksum(np.array(inputs, np.float32), inputs[-3:], *members)
        return Survey(
            sizes=np.array([len(rows) for rows in members]),
            labels=None if s.label else [train.labels[rows] for rows in members[:PLOTTED_CLIENTS]],
            checksum=total
            if s.format == 1
            else checksum(*splits, *validation, test.rows, start=total),
            held_out=np.array([*map(len, splits)]) if splits else None,
            scored=self.data.scored,
            validation=np.array([*map(len, validation)]) if splits else None,
            validated=self.data.validated,
            test_checksum=checksum(test.rows, test.labels),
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
            fits = fits and inputs.dtype != np.uint16  # which PyTorch cannot index there
            self._stores[id(inputs)] = torch.tensor(inputs, device=device) if fits else inputs
        return self._stores[id(inputs)]
