"""The models that have a name, fitted to the data's shape and classes."""

import math
from itertools import pairwise

from torch import nn

from fedbloom.errors import SettingsError, nearest
from fedbloom.tasks.data.examples import Schema

SMALL_IMAGE = 64  # pixels a side


def choose(name: str, schema: Schema) -> str:
    if name != "auto":
        return name
    if not schema.images or min(schema.shape[1:]) < 16:
        return "mlp"
    return "lenet" if max(schema.shape[1:]) <= SMALL_IMAGE else "resnet18"


def build(name: str, schema: Schema) -> nn.Module:
    inputs, classes = math.prod(schema.shape), len(schema.classes)
    if name == "logistic":
        return _dense(inputs, classes)
    if name == "mlp":
        return _dense(inputs, 200, 200, classes)
    if name == "lenet":
        return _lenet(schema)
    if name == "resnet18":
        return _resnet18(schema)
    known = ["auto", "logistic", "mlp", "lenet", "resnet18"]
    raise SettingsError(f"model cannot be {name!r}. {nearest(name, known)}")


def _dense(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _lenet(schema: Schema) -> nn.Sequential:
    channels, *sides = schema.shape
    padding = 0 if min(sides) >= 16 else 2  # or nothing would be left of the image
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 6), (6, 16)):
        # Pooling first gives the same values as ReLU first, for a quarter of the ReLUs.
        layers += [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()]
        sides = [(side + 2 * padding - 4) // 2 for side in sides]
    return nn.Sequential(*layers, *_dense(16 * math.prod(sides), 120, 84, len(schema.classes)))


def _resnet18(schema: Schema) -> nn.Module:
    from torchvision.models import resnet18

    model: nn.Module = resnet18(num_classes=len(schema.classes))
    model.conv1 = nn.Conv2d(schema.shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model
