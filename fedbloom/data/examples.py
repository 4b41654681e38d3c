"""A data set as arrays, and how they become a model's input."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import interpolate

from fedbloom.core.wire import Vector
from fedbloom.data.framing import Framing


class Schema(BaseModel):
    """What a model's inputs and outputs mean. A run folder keeps it as data.json."""

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...]
    shape: tuple[int, ...]  # of one input: (channels, height, width), or (features,)
    decoded: tuple[int, ...] = ()  # the shape that image files are decoded to
    features: tuple[str, ...] = ()  # a table's columns
    log: bool = False  # whether features go through asinh
    mean: tuple[float, ...] = ()  # of each channel or feature; subtracted
    std: tuple[float, ...] = ()  # then divided by
    imagenet: bool = False  # the model is torchvision's as published, for pretrained weights
    framing: Framing | None = None  # of those weights. Without one, images are stretched
    head: tuple[str, ...] = ()  # the layers that give the output; by default the last one declared
    clients: tuple[str, ...] = ()  # their names, under the natural partition

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    def but(self, **changes: Any) -> "Schema":
        return Schema.model_validate(self.model_dump() | changes)

    def prepare(self, stored: Vector | Tensor) -> Tensor:
        """Turn a batch of stored inputs into the model's, on the device where it is."""
        inputs = torch.as_tensor(stored)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        if self.log:
            inputs = inputs.asinh()
        if self.framing and inputs.shape[2:] != self.shape[1:]:
            inputs = self.framing.apply(inputs)
        if inputs.shape[1:] != self.shape:
            inputs = interpolate(inputs, self.shape[1:], mode="bilinear", antialias=True)
            inputs = inputs.expand(-1, *self.shape).contiguous()
        if self.mean:
            mean, std = self._scaling.to(inputs)
            inputs = (inputs - mean) / std
        return row_major(inputs.float())

    @cached_property
    def _scaling(self) -> Tensor:
        scaling = torch.tensor([self.mean, self.std], dtype=torch.float64)
        return scaling[..., None, None] if self.images else scaling


@dataclass(frozen=True)
class Examples:
    """The `rows` of `inputs`, which may be mapped from disk and shared with other examples."""

    inputs: Vector  # images are (n, channels, height, width); bytes stand for 0 to 1
    rows: Vector
    labels: Vector  # one for each of `rows`
    checksum: int

    @classmethod
    def whole(cls, inputs: Vector, labels: Vector) -> "Examples":
        return cls(inputs, np.arange(len(labels)), labels, checksum(inputs, labels))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Vector) -> "Examples":
        return Examples(self.inputs, self.rows[chosen], self.labels[chosen], self.checksum)


@dataclass(frozen=True)
class Data:
    schema: Schema
    train: Examples
    test: Examples
    owners: Vector | None = None  # each training example's client, where the data names one


def row_major(batch: Tensor) -> Tensor:
    """With a new tensor's strides, as a DataLoader gives it.

    `contiguous()` is not enough: one channel can look like channels-last, which convolutions then
    keep, so that `.view()` fails on their output.
    """
    return batch if batch.ndim < 3 else batch.contiguous().view(-1).view(batch.shape)


def checksum(*arrays: Any) -> int:
    """A CRC of arrays' contents, to notice changed data."""
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return value
