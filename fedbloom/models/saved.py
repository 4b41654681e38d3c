"""A model as a run folder holds it: a state dict under the plain model's names."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedbloom.models import wrappers


def state_dict(model: nn.Module) -> dict[str, Any]:
    state, names = model.state_dict(), wrappers.plain_names(model)
    plain = OrderedDict(
        (names[name], value.cpu().contiguous() if isinstance(value, Tensor) else value)
        for name, value in state.items()
    )
    # The modules' versions, without which some refuse their own state.
    vars(plain).update(vars(wrappers.inner(model).state_dict()))
    return plain


def restore(model: nn.Module, given: Mapping[str, Any]) -> None:
    """From names with or without the wrappers'. The versions are those of the model itself."""
    own = {plain: name for name, plain in wrappers.plain_names(model).items()}
    state = OrderedDict(given if given.keys() != own.keys() else {own[n]: given[n] for n in own})
    vars(state).update(vars(model.state_dict()))
    model.load_state_dict(state)


def options(model: nn.Module) -> dict[str, str]:
    """Each module's class and plain attributes, such as a slope. A state dict shows neither."""
    found = {"": " ".join(type(module).__name__ for module in model.modules())}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            value = getattr(value, "__name__", value) if callable(value) else value
            if name[0] != "_" and name != "training" and _is_plain(value):
                found[f"{path}.{name}"] = ascii(value)
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= 16 and all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
