"""Tells what a model computes, where its layers say it all."""

from typing import Any

import torch
from torch import nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def plain_layers(model: nn.Module) -> list[Any]:
    """A Sequential's layers, if it calls them in turn on a CPU in full precision, unwatched."""
    layers = list(model) if type(model) is nn.Sequential else []
    for module in [model, *layers]:
        odd_flatten = type(module) is nn.Flatten and (module.start_dim, module.end_dim) != (1, -1)
        if odd_flatten or "forward" in vars(module) or any(vars(module)[name] for name in _HOOKS):
            return []
    for p in (p for layer in layers for p in layer._parameters.values() if p is not None):
        hooked = p._backward_hooks or p._post_accumulate_grad_hooks
        if hooked or not p.is_cpu or p.dtype not in (torch.float32, torch.float64):
            return []
    return layers
