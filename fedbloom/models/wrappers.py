"""Sees through what libraries put around a model or an optimizer. It imports none of them."""

import re
from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fedbloom.errors import ProtocolError

_INSIDE = {  # a wrapper's class, and its attribute that holds the model
    "OptimizedModule": "_orig_mod",  # torch.compile
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AbstractGradSampleModule": "_module",  # Opacus
    "PeftModel": "base_model",
    "BaseTuner": "model",  # PEFT's second layer
}
_ADDED = re.compile(
    r"(?<![^.])(_orig_mod|_?module|base_model\.model|base_layer|modules_to_save|default)\."
)


@cache
def _inside(kind: type) -> str:
    return next((_INSIDE[base.__name__] for base in kind.__mro__ if base.__name__ in _INSIDE), "")


def inner(model: nn.Module) -> nn.Module:
    while attribute := _inside(type(model)):  # type: ignore[arg-type]
        model = getattr(model, attribute)
    return model


def plain_names(model: nn.Module) -> dict[str, str]:
    """For each key of the state dict, what it would be without wrappers, at any depth."""
    wrapped = {
        f"{path}.{attribute}".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if (attribute := _inside(type(module)))  # type: ignore[arg-type]
    }

    def plain(parts: list[str]) -> str:
        return ".".join(p for i, p in enumerate(parts, 1) if ".".join(parts[:i]) not in wrapped)

    return {name: plain(name.split(".")) if wrapped else name for name in model.state_dict()}


def bare_name(name: str) -> str:
    """For a name whose model is not at hand: without all that a wrapper may have added."""
    return _ADDED.sub("", name)


def real_optimizers(given: Any) -> list[Optimizer]:
    """Those that do the stepping, for an optimizer, a wrapper around some, or a list of either."""
    if isinstance(given, list | tuple):
        return list(dict.fromkeys(real for each in given for real in real_optimizers(each)))
    if inside := optimizers_inside(given):
        # One that hands only some of its parameters to a helper steps the others itself.
        ready = isinstance(given, Optimizer) and "param_groups" in vars(given)
        rest = ready and {*map(id, parameters_of([given]))} - {*map(id, parameters_of(inside))}
        return [given, *inside] if rest else inside
    if not isinstance(given, Optimizer):
        raise ProtocolError(f"A {type(given).__name__} is no PyTorch optimizer, and holds none.")
    return [given]


def optimizers_inside(holder: Any) -> list[Optimizer]:
    attributes = getattr(holder, "__dict__", {}).values()
    held = (o for value in attributes for o in (value if type(value) in (list, tuple) else [value]))
    return real_optimizers([o for o in held if isinstance(o, Optimizer) and o is not holder])


def parameters_of(optimizers: list[Optimizer]) -> list[nn.Parameter]:
    held = (p for o in optimizers for group in o.param_groups for p in group["params"])
    return list({id(p): p for p in held}.values())


def listed(optimizer: Any) -> list[Optimizer]:
    return list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]


def scale_rates(optimizer: Any, factor: float) -> None:
    for real in real_optimizers(optimizer):
        for group in real.param_groups:
            group["lr"] *= factor
