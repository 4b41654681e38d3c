"""Ties the arrays that the server sent to the tensors of a PyTorch model."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedbloom.core.layout import Layout, Role
from fedbloom.core.wire import Vector
from fedbloom.errors import ProtocolError


def as_numpy(tensor: Tensor) -> Vector:
    """Shares memory with a CPU tensor."""
    return tensor.detach().cpu().numpy()


def load(
    model: nn.Module, arrays: Sequence[Vector], names: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Copy `arrays` into the model, and return the tensors that they went to.

    Arrays without the model's names are its state dict, or else its parameters, in order.
    """
    state = model.state_dict(keep_vars=True)
    if names and all(name in state for name in names):
        tensors = {name: state[name] for name in names}
    elif unknown := [name for name in names if name not in state and not name.isdecimal()]:
        raise ProtocolError(f"The server sent an array {unknown[0]!r}, which the model has not.")
    else:
        tensors = state if len(arrays) == len(state) else dict(model.named_parameters())
    if len(tensors) != len(arrays):
        raise ProtocolError(f"The server sent {len(arrays)} arrays; the model has {len(state)}.")
    for (name, tensor), array in zip(tensors.items(), arrays, strict=True):
        if tensor.shape != array.shape:
            raise ProtocolError(
                f"The server's {name!r} has shape {array.shape}; the model's {tuple(tensor.shape)}."
            )
        tensor.detach().copy_(torch.from_numpy(array))
    return tensors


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

    def _stretches(self, vector: Vector) -> list[tuple[Tensor, Tensor]]:
        pieces = torch.from_numpy(vector).split_with_sizes([p.numel() for p in self.entries])
        return [(p, piece.view(p.shape)) for p, piece in zip(self.entries, pieces, strict=True)]
