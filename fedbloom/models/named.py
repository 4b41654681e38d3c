"""The models that have a name, fitted to the data's shape and classes."""

import copy
import inspect
import math
from itertools import pairwise

import torch
from torch import nn

from fedbloom import references
from fedbloom.data.cache import Size
from fedbloom.data.framing import Framing
from fedbloom.data.schema import Schema
from fedbloom.errors import SettingsError, explained, nearest
from fedbloom.models import pretrained, torchvision_models
from fedbloom.models.torchvision_models import SMALL_IMAGE
from fedbloom.settings import Settings

_OURS = ("auto", "logistic", "mlp", "lenet")


def choose(settings: Settings, schema: Schema) -> str:
    if settings.model != "auto":
        return settings.model
    sides = (schema.decoded or schema.shape)[1:]
    if not schema.images or min(sides) < 16:
        return "mlp"
    return "lenet" if max(sides) <= SMALL_IMAGE else "resnet18"


def decoding_size(settings: Settings, fitted: Schema | None = None) -> Size:
    """Images are kept no larger than the model needs; smaller ones are enlarged batch by batch."""
    earlier = pretrained.earlier_schema(settings.weights)
    framing = known.framing if (known := fitted or earlier) else _framing(settings)
    if earlier and earlier.decoded:
        return Size(earlier.decoded, framing=framing)
    return Size((), settings.image_size, max(SMALL_IMAGE, _least_side(settings)), framing)


def fit(schema: Schema, settings: Settings, stored: Schema | None = None) -> Schema:
    """The schema with the input that the model takes, or that a `stored` run has been giving it."""
    if stored and stored.images == schema.images:
        return _with_input_of(stored, schema).but(head=stored.head)
    schema = _fit_input(schema, settings.replace(model=choose(settings, schema)))
    if ":" in settings.model and (settings.weights or settings.freeze):
        blank, model = torch.zeros(2, *schema.shape), _own(settings, schema)
        head = pretrained.output_layers(model, lambda m: m(blank.to(next(m.parameters()))))
        return schema.but(head=head)
    return schema


def _fit_input(schema: Schema, settings: Settings) -> Schema:
    name, stock = settings.model, _in_torchvision(settings.model)
    if settings.weights == "torchvision" and not stock:
        raise SettingsError(f"weights: torchvision has none for the model {name}.")
    if not schema.images and (stock or name == "lenet"):
        raise SettingsError(f"The model {name} needs images. For a table use mlp or logistic.")
    earlier = pretrained.earlier_schema(settings.weights)
    if earlier and earlier.images == schema.images:
        return _with_input_of(earlier, schema)
    if not schema.images:
        return schema
    channels, *sides = schema.shape
    least, framing = _least_side(settings), _framing(settings)
    if framing or settings.image_size or min(sides) < least or name.startswith(("vit_", "maxvit_")):
        sides = [settings.image_size or least] * 2
    if stock and settings.weights:
        published = torchvision_models.preprocessing(name)
        scaling = {"mean": published.mean, "std": published.std}
        return schema.but(shape=(3, *sides), imagenet=True, framing=framing, **scaling)
    return schema.but(shape=(3 if stock and name != "resnet18" else channels, *sides))


def _with_input_of(run: Schema, schema: Schema) -> Schema:
    taken = {"log", "mean", "std", "imagenet", "framing", *["levels"] * bool(run.levels)}
    if run.images or (run.features and schema.features):
        taken |= {"shape", "features", "forms"}
    elif run.shape != schema.shape:  # loading the weights will say so
        return schema
    return schema.but(**run.model_dump(include=taken))


def _framing(settings: Settings) -> Framing | None:
    """An `image-size` of the user's own takes in the whole image."""
    if settings.image_size or not (settings.weights and _in_torchvision(settings.model)):
        return None
    found = torchvision_models.preprocessing(settings.model)
    return Framing(found.resize_size[0], found.crop_size[0], found.interpolation.value)


def build(settings: Settings, schema: Schema) -> nn.Module:
    name, inputs, classes = settings.model, math.prod(schema.shape), schema.outputs
    if name == "logistic":
        return _dense(inputs, classes)
    if name == "mlp":
        return _dense(inputs, 200, 200, classes)
    if name == "lenet":
        return _lenet(schema)
    stock = _in_torchvision(name)
    return torchvision_models.build(name, schema) if stock else _own(settings, schema)


def _in_torchvision(name: str) -> bool:
    if name in _OURS or ":" in name:
        return False
    if name not in (names := torchvision_models.names()):
        raise SettingsError(f"model cannot be {name!r}. {nearest(name, [*_OURS, *names])}")
    return True


def _least_side(settings: Settings) -> int:
    if not _in_torchvision(settings.model):
        return 4 if settings.model == "lenet" else 1
    least, published = torchvision_models.sides(settings.model)
    return published if settings.weights or least >= 224 else least


def _own(settings: Settings, schema: Schema) -> nn.Module:
    """A module, or a class or function that is given those of three arguments that it takes."""
    found = references.find(settings, "model")
    known = {
        "num_classes": schema.outputs,
        "in_channels": schema.shape[0],
        "input_shape": schema.shape,
    }
    advice = f"It may take {', '.join(known)}."
    with explained(SettingsError, f"model: cannot make {settings.model}", advice):
        if isinstance(found, nn.Module):
            model = copy.deepcopy(found)
        else:
            taken = inspect.signature(found).parameters
            model = found(**{name: value for name, value in known.items() if name in taken})
        if not isinstance(model, nn.Module):
            raise TypeError(f"it gives a {type(model).__name__}, not an nn.Module")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            model.eval()(torch.zeros(2, *schema.shape))
    return model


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
    return nn.Sequential(*layers, *_dense(16 * math.prod(sides), 120, 84, schema.outputs))
