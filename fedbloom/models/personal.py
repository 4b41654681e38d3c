"""Finds the tensors that `personal` names, and puts a client's own values into them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from torch import Tensor, nn

from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError, nearest
from fedbloom.models import pretrained, tensors, wrappers

KEY = "fedbloom.personal"  # of their values, among what a client keeps
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def words(personal: str | Iterable[str]) -> list[str]:
    given = personal.split(",") if isinstance(personal, str) else personal
    return [word for item in given if (word := item.strip()) not in ("", "none")]


def find(model: nn.Module, personal: str | Iterable[str], head: Sequence[str] = ()) -> set[int]:
    """Their ids."""
    return {id(tensor) for word in words(personal) for tensor in _named(model, word, head)}


def restore(model: nn.Module, own: Mapping[str, Vector]) -> None:
    if own:
        tensors.load(model, [*own.values()], [*own])


def _named(model: nn.Module, word: str, head: Sequence[str]) -> list[Tensor]:
    if word == "all":
        return _inside([model])
    if word == "head":
        return _inside(map(model.get_submodule, pretrained.head(model, head)))
    if word == "norm":
        if not (found := _inside(m for m in model.modules() if isinstance(m, _NORMS))):
            raise SettingsError(
                "personal is norm, as under FedBN, but the model has no normalisation layer with "
                "parameters or statistics. Choose a model with some, or name the modules."
            )
        return found
    plain = wrappers.plain_names(model)
    state = {plain[name]: tensor for name, tensor in tensors.state_of(model).items()}
    if not (found := [t for name, t in state.items() if f"{name}.".startswith(f"{word}.")]):
        modules = dict.fromkeys(name.rpartition(".")[0] or name for name in state)
        advice = nearest(word, ["none", "norm", "head", "all", *modules])
        raise SettingsError(f"personal: the model has no tensors in {word!r}. {advice}")
    return found


def _inside(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for m in modules for tensor in chain(m.parameters(), m.buffers())]
