"""Ties the arrays that the server sent to the tensors of a PyTorch model."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedbloom.core.layout import Layout, Role
from fedbloom.core.wire import Vector
from fedbloom.errors import ProtocolError
from fedbloom.models import wrappers


def as_numpy(tensor: Tensor) -> Vector:
    """Shares memory with a CPU tensor. NumPy has no bfloat16, but float32 holds it exactly."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict's own tensors. A module's extra state may be any object, and stays out."""
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def check_can_travel(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_complex():
            raise ProtocolError(
                f"The model's {name!r} is complex, and only real numbers travel. Keep it as "
                "torch.view_as_real gives it, and call torch.view_as_complex where it is used."
            )
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise ProtocolError(
                f"The model's {name!r} is sparse or quantized, and cannot travel. If it never "
                "changes, register it as a buffer with persistent=False."
            )


def named(model: nn.Module, names: Sequence[str]) -> dict[str, Tensor]:
    """The tensors of these names, whether the model is wrapped here, at the server, or both."""
    state = state_of(model)
    if state.keys() >= set(names):
        return {name: state[name] for name in names}
    plain = {new: state[old] for old, new in wrappers.plain_names(model).items() if old in state}
    if plain.keys() >= set(names):
        return {name: plain[name] for name in names}
    bare: dict[str, list[Tensor]] = {}
    for name, tensor in state.items():
        bare.setdefault(wrappers.bare_name(name), []).append(tensor)
    if unknown := [name for name in names if len(bare.get(wrappers.bare_name(name), ())) != 1]:
        raise ProtocolError(f"The server sent an array {unknown[0]!r}, which the model has not.")
    found = {name: bare[wrappers.bare_name(name)][0] for name in names}
    sent = set(map(id, found.values()))
    bases = (t for name, t in state.items() if ".base_layer." in name)
    unsent = [name for name, t in state.items() if t.requires_grad and id(t) not in sent]
    if unsent and not sent.isdisjoint(map(id, bases)):
        raise ProtocolError(
            f"The server's model has no adapters, so what is learnt in {unsent[0]!r} would be "
            "lost. Give it the same ones."
        )
    return found


def load(
    model: nn.Module, arrays: Sequence[Vector], names: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Copy `arrays` into the model, and return the tensors that they went to."""
    numbered = all(name.isdecimal() for name in names)
    if numbered and not (names and state_of(model).keys() >= set(names)):
        tensors = _in_order(model, len(arrays))
    else:
        tensors = named(model, names)
    check_can_travel(tensors)
    for (name, tensor), array in zip(tensors.items(), arrays, strict=True):
        if tensor.shape != array.shape:
            raise ProtocolError(
                f"The server's {name!r} has shape {array.shape}; the model's {tuple(tensor.shape)}."
            )
        tensor.detach().copy_(torch.from_numpy(array))
    return tensors


def _in_order(model: nn.Module, count: int) -> dict[str, Tensor]:
    """Arrays without names are the state dict, or the parameters, or the trainable ones."""
    state, parameters = state_of(model), dict[str, Tensor](model.named_parameters())
    for tensors in (state, parameters, {n: p for n, p in parameters.items() if p.requires_grad}):
        if len(tensors) == count:
            return tensors
    raise ProtocolError(f"The server sent {count} arrays; the model has {len(state)}.")


def layout_of(tensors: Mapping[str, Tensor], trained: Iterable[Tensor]) -> Layout:
    """Shared is what is `trained` and takes a gradient. Any other parameter is frozen."""
    shared = {id(tensor) for tensor in trained if tensor.requires_grad}

    def role(tensor: Tensor) -> Role:
        other = Role.FROZEN if isinstance(tensor, nn.Parameter) else Role.BUFFER
        return Role.SHARED if id(tensor) in shared else other

    return Layout({name: role(tensor) for name, tensor in tensors.items()})


class Shared:
    """The shared parameters, as tensors and as one flat vector.

    A tied parameter is one tensor here, but has a stretch of the vector for each of its names.
    """

    def __init__(self, entries: list[Tensor]) -> None:
        self.entries, self.parameters = entries, list({id(p): p for p in entries}.values())
        if not entries:
            raise ProtocolError("The optimizer holds none of the model's trainable parameters.")
        double = any(p.dtype == torch.float64 for p in entries)
        self.dtype = np.float64 if double else np.float32
        self.size = sum(p.numel() for p in entries)

    def flatten(self, tensors: Sequence[Tensor]) -> Vector:
        """One vector from a tensor for each parameter."""
        by_id = {id(p): tensor for p, tensor in zip(self.parameters, tensors, strict=True)}
        vector = np.empty(self.size, self.dtype)
        for p, stretch in self._stretches(vector):
            stretch.copy_(by_id[id(p)].detach())
        return vector

    def unflatten(self, vector: Vector) -> list[Tensor]:
        """A tensor for each parameter, with its device, dtype and memory format."""
        stretches = {id(p): stretch for p, stretch in self._stretches(vector)}
        return [torch.empty_like(p).copy_(stretches[id(p)]) for p in self.parameters]

    def by_entry(self, numbers: Sequence[float]) -> Vector:
        """From a number for each parameter, one for each of their names."""
        by_id = dict(zip(map(id, self.parameters), numbers, strict=True))
        return np.array([by_id[id(p)] for p in self.entries])

    def spread(self, numbers: Sequence[float]) -> Vector:
        """Each parameter's number for all its values, to broadcast against a vector."""
        if len(set(numbers)) == 1:
            return np.array(numbers[:1], self.dtype)
        return self.by_entry(numbers).astype(self.dtype).repeat([p.numel() for p in self.entries])

    def _stretches(self, vector: Vector) -> list[tuple[Tensor, Tensor]]:
        pieces = torch.from_numpy(vector).split_with_sizes([p.numel() for p in self.entries])
        return [(p, piece.view(p.shape)) for p, piece in zip(self.entries, pieces, strict=True)]
