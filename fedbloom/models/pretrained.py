"""Starts a model from given weights, and freezes all of it but the head."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedbloom import files
from fedbloom.data.examples import Schema
from fedbloom.errors import SettingsError, explained
from fedbloom.models import torchvision_models
from fedbloom.settings import Settings


def earlier_schema(weights: str) -> Schema | None:
    """The schema of the run that made these weights, if they lie in its folder."""
    path = Path(weights).parent / "data.json"
    if weights and (path.parent / "config.toml").is_file() and path.is_file():
        with files.reading(path):
            return Schema.model_validate_json(path.read_bytes())
    return None


def read(settings: Settings) -> dict[str, Any]:
    advice = "Give the path of a state dict that torch.save wrote."
    with explained(SettingsError, f"weights: cannot load {settings.weights}", advice):
        if settings.weights == "torchvision":
            return torchvision_models.published_weights(settings.model)
        found = torch.load(settings.weights, "cpu", weights_only=True)
        found = found.get("state_dict", found)
        return {name.removeprefix("module."): tensor for name, tensor in found.items()}


def load(model: nn.Module, given: Mapping[str, Any], source: str) -> None:
    """Everything must fit but the head, which stays new if it has another number of classes."""
    state, prefix = model.state_dict(), _head(model)
    head = {name for name in state if name.rpartition(".")[0] == prefix}
    unfit = {n for n, t in state.items() if getattr(given.get(n), "shape", None) != t.shape}
    counters = {n for n in unfit if n.endswith("num_batches_tracked")}  # old files lack them
    if wrong := [name for name in state if name in unfit - head - counters]:
        raise SettingsError(
            f"weights: {source} is for another model. It lacks {wrong[0]!r} of shape "
            f"{tuple(state[wrong[0]].shape)}, and {len(wrong) - 1} more."
        )
    left = counters | (head if head & unfit else set())
    model.load_state_dict(state | {name: given[name] for name in state.keys() - left})


def freeze(model: nn.Module) -> None:
    model.requires_grad_(False).get_submodule(_head(model)).requires_grad_()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # its statistics are frozen too
            vars(module.eval())["train"] = partial(_stay, module)


def stopped(model: nn.Module) -> list[torch.Tensor]:
    """The statistics that `freeze` has stopped."""
    held = [module for module in model.modules() if getattr(module.train, "func", None) is _stay]
    return [buffer for module in held for buffer in module.buffers()]


def _stay(module: nn.Module, mode: bool = True) -> nn.Module:
    return module


def _head(model: nn.Module) -> str:
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not layers:
        raise SettingsError("The model has no Linear or Conv2d layer that could be its head.")
    return str(layers[-1])
