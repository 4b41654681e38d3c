"""torchvision's classifiers by name, fitted to the data."""

from typing import Any

from torch import nn

from fedbloom.data.schema import Schema
from fedbloom.errors import SettingsError

SMALL_IMAGE = 64  # pixels a side


def _models() -> Any:
    from torchvision import models  # takes seconds, so only when one of them is used

    return models


def names() -> list[str]:
    return list(_models().list_models(_models()))


def sides(name: str) -> tuple[int, int]:
    """The least side of an image that the model takes, and the side that it was published for."""
    least = min(_models().get_model_weights(name).DEFAULT.meta["min_size"])
    return least, preprocessing(name).crop_size[0]


def preprocessing(name: str) -> Any:
    """As published with the model's best weights."""
    return _models().get_model_weights(name).DEFAULT.transforms()


def build(name: str, schema: Schema) -> nn.Module:
    options: dict[str, Any] = {"num_classes": schema.outputs}
    if name in ("googlenet", "inception_v3"):
        options |= {"aux_logits": False, "init_weights": True, "transform_input": schema.imagenet}
    if name.startswith("vit_"):
        options["image_size"] = schema.shape[-1]
    if name.startswith("maxvit_"):
        options["input_size"] = schema.shape[1:]
    try:
        model: nn.Module = _models().get_model(name, **options)
    except (AssertionError, ValueError) as error:
        raise SettingsError(
            f"image-size {schema.shape[-1]} does not suit {name}: {error}"
        ) from error
    if name == "resnet18" and not schema.imagenet:
        if max(schema.shape[1:]) <= SMALL_IMAGE:  # the usual stem would quarter each side at once
            model.conv1 = nn.Conv2d(schema.shape[0], 64, 3, padding=1, bias=False)
            model.maxpool = nn.Identity()
        else:
            model.conv1 = nn.Conv2d(schema.shape[0], 64, 7, 2, 3, bias=False)
    return model


def published_weights(name: str) -> dict[str, Any]:
    return dict(_models().get_model(name, weights="DEFAULT").state_dict())
