"""What the tasks that settings describe have in common: a schema, and a model fitted to it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fedbloom.data.examples import Schema
from fedbloom.errors import SettingsError
from fedbloom.models import named, pretrained
from fedbloom.settings import Settings
from fedbloom.tasks.task import Task


class BuiltInTask(Task):
    # Bounds every control variate. Unclipped, one spike can make SCAFFOLD collapse to chance.
    max_grad_norm = 5.0
    evaluation_batch_size = 1024
    data_schema: Schema

    def __init__(self, settings: Settings, schema: Schema) -> None:
        self.settings = settings.replace(model=named.choose(settings, schema))
        self.data_schema, self.classes = named.fit(schema, self.settings), schema.classes
        if settings.augment and not schema.images:
            raise SettingsError("augment crops and flips images, but the data is a table.")

    def model(self) -> nn.Module:
        model = named.build(self.settings, self.data_schema)
        if self.settings.weights:
            pretrained.load(model, self._weights, self.settings.weights)
        if self.settings.freeze:
            pretrained.freeze(model)
        return model

    def augment(self, inputs: Tensor) -> Tensor:
        return crop_and_flip(inputs) if self.settings.augment else inputs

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
    return picked.permute(0, 3, 1, 2).contiguous()
