"""What a model's inputs and outputs mean. A run folder keeps it as data.json."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import torch
from pydantic import BaseModel, ConfigDict, field_serializer
from torch import Tensor
from torch.nn.functional import interpolate

from fedbloom.core.wire import Vector
from fedbloom.data.framing import Framing

FORMAT = 2
Kind: TypeAlias = Literal["number", "yes/no", "date", "category", "empty"]
Order: TypeAlias = Literal["", "day-first", "month-first"]
_WHITE = {torch.uint8: 255, torch.uint16: 65535}


class Feature(BaseModel):
    """How a table's column is read, and which inputs it makes."""

    model_config = ConfigDict(frozen=True)

    kind: Kind = "number"
    unit: str = ""  # written beside its numbers
    order: Order = ""  # of dates like 01/02/2024
    log: bool = False  # whether it goes through asinh, once it is scaled
    gaps: bool = False  # whether one more input says that it is missing
    categories: tuple[str, ...] = ()  # an input each

    @property
    def words(self) -> str:
        return f"{self.kind} in {self.unit}" if self.unit else self.kind

    @property
    def width(self) -> int:
        return (len(self.categories) if self.kind == "category" else 1) + self.gaps


NUMBER = Feature()


class Scale(BaseModel):
    """Of a label that is a number. The model learns (label - mean) / std."""

    model_config = ConfigDict(frozen=True)

    mean: float = 0.0
    std: float = 1.0


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)

    # Format 1 takes every feature for a number, splits row by row, and keeps images in 8 bits.
    format: int = 1
    classes: tuple[str, ...]
    label: Scale | None = None  # in place of classes
    shape: tuple[int, ...]  # of one input: (channels, height, width), or (values,)
    decoded: tuple[int, ...] = ()  # the shape that image files are decoded to
    levels: tuple[float, ...] = ()  # black and white, in images of more than 8 bits
    features: tuple[str, ...] = ()  # a table's columns
    forms: dict[str, Feature] = {}  # of those that are not plain numbers
    identifiers: tuple[str, ...] = ()  # columns that `predict` carries through
    left_out: tuple[str, ...] = ()  # columns that no file or site has as a feature
    label_column: str = ""
    comma: bool = False  # whether a file had a decimal comma
    unnamed: int = 0  # how many columns the table had, if it had no header
    log: bool = False  # whether all numbers go through asinh
    mean: tuple[float, ...] = ()  # of each channel or feature; subtracted
    std: tuple[float, ...] = ()  # then divided by
    imagenet: bool = False  # the model is torchvision's as published, for pretrained weights
    framing: Framing | None = None  # of those weights. Without one, images are stretched
    head: tuple[str, ...] = ()  # the layers that give the output; by default the last one declared
    clients: tuple[str, ...] = ()  # their names, under the natural partition

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    @field_serializer("forms")
    def _briefly(self, forms: dict[str, Feature]) -> dict[str, Any]:
        return {name: form.model_dump(exclude_defaults=True) for name, form in forms.items()}

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    @property
    def outputs(self) -> int:
        return 1 if self.label else len(self.classes)

    def form(self, feature: str) -> Feature:
        return self.forms.get(feature, NUMBER)

    def but(self, **changes: Any) -> "Schema":
        return Schema.model_validate(dict(self) | changes)

    def with_features(self, forms: dict[str, Feature]) -> "Schema":
        special = {name: form for name, form in forms.items() if form != NUMBER}
        width = sum(form.width for form in forms.values())
        return self.but(features=tuple(forms), forms=special, shape=(width,))

    def without_empty(self) -> "Schema":
        forms = {name: self.form(name) for name in self.features}
        kept = {name: form for name, form in forms.items() if form.kind != "empty"}
        return self.with_features(kept) if len(kept) < len(forms) else self

    def prepare(self, stored: Vector | Tensor) -> Tensor:
        """Turn a batch of stored inputs into the model's, on the device where it is."""
        inputs = torch.as_tensor(stored)
        if not self.images:  # `features.encode` has done it
            return inputs
        if white := _WHITE.get(inputs.dtype):
            inputs = inputs.float().div_(white)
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
        return torch.tensor([self.mean, self.std], dtype=torch.float64)[..., None, None]


def row_major(batch: Tensor) -> Tensor:
    """With a new tensor's strides, as a DataLoader gives it.

    `contiguous()` is not enough: one channel can look like channels-last, which convolutions then
    keep, so that `.view()` fails on their output.
    """
    return batch if batch.ndim < 3 else batch.contiguous().view(-1).view(batch.shape)
