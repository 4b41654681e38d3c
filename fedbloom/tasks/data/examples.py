"""A data set as arrays, and how they become a model's input."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from fedbloom.wire import Vector


class Schema(BaseModel):
    """What a model's inputs and outputs mean. A run folder keeps it as data.json."""

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...]
    shape: tuple[int, ...]  # of one input: (channels, height, width), or (features,)

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    def prepare(self, stored: Vector) -> Tensor:
        """Turn a batch of stored inputs into the model's."""
        inputs = torch.from_numpy(stored).float()
        return inputs.div_(255) if stored.dtype == np.uint8 else inputs


@dataclass(frozen=True)
class Examples:
    inputs: Vector  # images are (n, channels, height, width); bytes stand for 0 to 1
    labels: Vector

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Data:
    schema: Schema
    train: Examples
    test: Examples


def checksum(*arrays: Any) -> int:
    """A CRC of arrays' contents, to notice changed data."""
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return value
