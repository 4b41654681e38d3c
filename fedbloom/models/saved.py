"""A model as a run folder holds it: a state dict under the plain model's names."""

import zlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedbloom.models import wrappers

_RUNNING = ("training", "train")  # attributes that say what a module is doing, not what it is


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


def make_of(model: nn.Module) -> int:
    """A checksum of its modules and their options, which a state dict does not show."""

    def is_option(value: object) -> bool:
        if type(value) in (tuple, list):
            return all(map(is_option, value))  # type: ignore[call-overload]
        return isinstance(value, int | float | str)

    def options(module: nn.Module) -> list[tuple[str, object]]:
        public = {k: v for k, v in vars(module).items() if k[0] != "_" and k not in _RUNNING}
        named = {k: getattr(v, "__name__", v) if callable(v) else v for k, v in public.items()}
        return sorted((name, value) for name, value in named.items() if is_option(value))

    described = [(type(module).__name__, options(module)) for module in model.modules()]
    return zlib.crc32(ascii(described).encode())
