"""Starts a model from given weights, and freezes all of it but the head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbloom import files
from fedbloom.data.schema import Schema
from fedbloom.errors import SettingsError, explained
from fedbloom.models import tensors, torchvision_models, wrappers
from fedbloom.settings import Settings


def earlier_schema(weights: str) -> Schema | None:
    """The schema of the run that made these weights, if they lie in its folder."""
    path = Path(weights).parent / "data.json"
    if weights and (path.parent / "config.toml").is_file() and path.is_file():
        with files.reading(path):
            return Schema.read(path)
    return None


def read(settings: Settings) -> dict[str, Any]:
    advice = "Give the path of a state dict that torch.save wrote."
    with explained(SettingsError, f"weights: cannot load {settings.weights}", advice):
        if settings.weights == "torchvision":
            return torchvision_models.published_weights(settings.model)
        found = torch.load(settings.weights, "cpu", weights_only=True)
        return dict(found.get("state_dict", found))


def load(model: nn.Module, given: Mapping[str, Any], source: str, schema: Schema) -> None:
    """Everything must fit but the head, which stays new for classes that it did not have."""
    state, layers = tensors.state_of(model), head(model, schema.head)
    bare = {wrappers.bare_name(name): tensor for name, tensor in given.items()}
    given = {name: given.get(name, bare.get(wrappers.bare_name(name))) for name in state}
    last = {name for name in state if name.rpartition(".")[0] in layers}
    unfit = {n for n, t in state.items() if getattr(given[n], "shape", None) != t.shape}
    counters = {n for n in unfit if n.endswith("num_batches_tracked")}  # old files lack them
    if wrong := [name for name in state if name in unfit - last - counters]:
        raise SettingsError(
            f"weights: {source} is for another model. It lacks {wrong[0]!r} of shape "
            f"{tuple(state[wrong[0]].shape)}, and {len(wrong) - 1} more."
        )
    classes = earlier.classes if (earlier := earlier_schema(source)) else schema.classes
    new = last if last & unfit or classes != schema.classes else set()
    for name in state.keys() - counters - new:
        state[name].detach().copy_(given[name])
    for name in new if earlier else ():
        _copy_rows(given[name], classes, state[name].detach(), schema.classes)


def _copy_rows(old: Any, old_classes: Sequence[str], new: Tensor, classes: Sequence[str]) -> None:
    """Each class that an earlier run had keeps its row of the head."""
    fitting = (len(old_classes), *new.shape[1:]), (len(classes), *new.shape[1:])
    if (getattr(old, "shape", None), new.shape) == fitting:
        rows = dict(zip(old_classes, old, strict=True))
        for name, row in zip(classes, new, strict=True):
            row.copy_(rows.get(name, row))


def freeze(model: nn.Module, schema: Schema) -> None:
    model.requires_grad_(False)
    for name in head(model, schema.head):
        model.get_submodule(name).requires_grad_()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # its statistics are frozen too
            vars(module.eval())["train"] = partial(_stay, module)


def stopped(model: nn.Module) -> list[torch.Tensor]:
    """The statistics that `freeze` has stopped."""
    held = [module for module in model.modules() if getattr(module.train, "func", None) is _stay]
    return [buffer for module in held for buffer in module.buffers()]


def _stay(module: nn.Module, mode: bool = True) -> nn.Module:
    return module


def output_layers(model: nn.Module, run: Callable[[nn.Module], Any]) -> tuple[str, ...]:
    """The layers from which the output follows with no other in between."""
    cuts: dict[Tensor, str] = {}

    def cut(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        cuts[leaf := output.detach().requires_grad_()] = name
        return leaf.clone()

    # If the model does not fit the data, the trial batch will say why.
    with suppress(Exception), ExitStack() as undo, torch.enable_grad():
        for name, module in model.named_modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                undo.enter_context(module.register_forward_hook(partial(cut, name)))
        output = run(wrappers.inner(model).eval())
        total = getattr(output, "logits", output).sum()
        reached = zip(
            cuts.values(), torch.autograd.grad(total, [*cuts], allow_unused=True), strict=True
        )
        return tuple(dict.fromkeys(name for name, gradient in reached if gradient is not None))
    return ()


def head(model: nn.Module, known: Sequence[str] = ()) -> Sequence[str]:
    """The layers that give the output. Unless they are known, it is the last one declared."""
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    if not (found := known or layers[-1:]):
        raise SettingsError("The model has no Linear layer or convolution that could be its head.")
    return found
