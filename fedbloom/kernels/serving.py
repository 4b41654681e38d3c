"""Puts the kernels behind a model, which itself stays as it is. Numba loads only if they may serve.

A model that is one chain of layers with kernels runs as that. Any other runs its own code, under
one of the `modes` if that helps.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import chain as joined
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedbloom.kernels import purity
from fedbloom.kernels.layer import placement
from fedbloom.kernels.modes import ChannelsLast, Piecewise, ordinary, usual_order

if TYPE_CHECKING:
    from fedbloom.kernels.chain import Chain

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LINKS = {
    *(nn.Conv1d, nn.Conv2d, nn.MaxPool1d, nn.MaxPool2d, nn.Linear, nn.ReLU, nn.Identity),
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Flatten, nn.Unflatten),
    *(nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.LogSoftmax, nn.Softmax, nn.Sigmoid, nn.Sequential, nn.ModuleList, nn.ModuleDict),
}
_NARROW, _SMALL_IMAGE, _FULL_BATCH = 16, 32 * 32, 32  # where single kernels repay their copying
_FEW_VALUES = 4096  # in a batch, for which a mode costs more than it gains
_KEPT_CHAINS = 256  # one for each size of batch, in training and in evaluation


class Kernels:
    """What is known of one model. It must not refer to it, or neither would ever be freed."""

    def __init__(self, model: nn.Module) -> None:
        self._chains: dict[tuple[Any, ...], tuple[Chain | None, list[Any]]] = {}
        self._survey(model)

    def chain(self, model: nn.Module, inputs: Any, tap: Tensor | None = None) -> "Chain | None":
        """The chain that computes what the model does on these inputs, if there is one."""
        if not (self.may_be_chain and ordinary(inputs) and inputs.ndim > 1):
            return None
        if known := self._chains.get(self._key(inputs, [*self._state(), tap])):
            return known[0]
        self._survey(model)
        if not self.may_be_chain:
            return None
        from fedbloom.kernels.recorder import record

        if len(self._chains) >= _KEPT_CHAINS:
            self._chains.clear()
        state, found = [*self._state(), tap], record(model, inputs.shape, tap)
        self._chains[self._key(inputs, state)] = found, state  # kept, so that no id is used again
        return found

    def output(self, model: nn.Module, inputs: Any, forward: Callable[[], Any], own: bool) -> Any:
        """What `forward` gives. If that is not the user's `own`, it is model(inputs)."""
        # Without convolutions, only a whole step gains anything.
        if not own and self._channels and (chain := self.chain(model, inputs)):
            return chain(inputs)
        if not (self._channels and ordinary(inputs) and inputs.ndim == 4) or any(self._hooks):
            return forward()
        small = inputs.shape[2:].numel() <= _SMALL_IMAGE and len(inputs) >= _FULL_BATCH
        if self._channels <= _NARROW and small:
            with Piecewise():
                return forward()
        if own or not self._sealed or inputs.numel() < _FEW_VALUES:
            return forward()
        with ChannelsLast():
            output = forward()
        return tree_map_only(Tensor, usual_order, output)

    def load(self) -> None:
        """Compile now, or read from the cache, what would else be at its first use."""
        if self.may_be_chain or 0 < self._channels <= _NARROW:
            for name in ("recorder", "descent", "entropy", "sums"):
                import_module(f"{__package__}.{name}")

    def _survey(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._parameters = list(model.parameters())
        self._hooks = [vars(module)[name] for module in modules for name in _HOOKS]
        self._hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._holders: list[Any] = [
            d for m in modules for d in (vars(m), m._parameters, m._modules)
        ]
        homes = {type(module): type(module).__module__ for module in modules}
        usable = (
            not any(m._compiled_call_impl for m in modules)
            and not any(home.startswith(("torch._dynamo", "torch.jit")) for home in homes.values())
            and all(p.is_cpu and p.dtype == torch.float32 for p in self._parameters)
        )
        widths = (m.out_channels for m in modules if isinstance(m, nn.Conv1d | nn.Conv2d))
        self._channels = max(widths, default=0) if usable else 0  # of its widest convolution
        self._readers = purity.dependencies(model) if usable else None
        # Whether nothing but the output leaves it.
        known = all(home.startswith(("torch.nn.", "torchvision.")) for home in homes.values())
        self._sealed = known or self._readers is not None
        linked = all(kind in _LINKS for kind, home in homes.items() if home.startswith("torch."))
        self.may_be_chain = linked and self._readers is not None and not any(self._hooks)

    def _state(self) -> list[Any]:
        """All that decides what the model computes. If any of it is replaced, so is the chain."""
        values = joined.from_iterable(map(dict.values, self._holders))
        return [*values, any(self._hooks), *(read() for read in self._readers or ())]

    def _key(self, inputs: Tensor, state: list[Any]) -> tuple[Any, ...]:
        modes = torch.is_grad_enabled(), torch.get_num_threads()
        return inputs.shape, modes, *map(id, state), *map(placement, self._parameters)


_KNOWN = WeakKeyDictionary[nn.Module, Kernels]()


def kernels_of(model: nn.Module) -> Kernels:
    return _KNOWN.get(model) or _KNOWN.setdefault(model, Kernels(model))
