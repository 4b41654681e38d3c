"""Two ways to speed up the convolutions of a model that is no chain, while its own code runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_PIECES = {torch.conv2d, functional.max_pool2d, torch.max_pool2d}
_BLIND = {
    *("batch_norm", "group_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "dropout2d"),
    *("relu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "elu", "gelu", "silu"),
    *("tanh", "sigmoid", "add", "sub", "mul", "mean", "cat", "interpolate", "conv_transpose2d"),
    *("size", "dim"),
}


def ordinary(x: Any) -> bool:
    """Whether it is a float32 tensor on the CPU, and PyTorch would simply compute with it."""
    plain = type(x) is Tensor and x.dtype == torch.float32 and x.layout == torch.strided
    special = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    # Under a checkpoint the backward pass computes again, and must save the same tensors.
    repeated = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return plain and x.is_cpu and not (special or repeated or x.is_nested)


class Piecewise(TorchFunctionMode):
    """Each convolution and pooling is a chain of its own. The model sees the usual tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PIECES and args and ordinary(args[0]) and args[0].is_contiguous():
            from fedbloom.kernels.recorder import record

            if chain := record(lambda x: func(x, *args[1:], **kwargs), args[0].shape):
                return chain(args[0])
        return func(*args, **kwargs)


class ChannelsLast(TorchFunctionMode):
    """PyTorch is faster with the channels last in memory. Only calls that cannot tell see that."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if func is torch.conv2d and len(args) > 1 and ordinary(args[0]) and args[0].ndim == 4:
            # PyTorch then reorders the weight too, which does not pay if that is the larger.
            x, weight, *rest = args
            pays = len(x) * x.shape[2:].numel() > 2 * weight.shape[1:].numel()
            args = (
                x.to(memory_format=torch.channels_last) if pays else x.contiguous(),
                weight,
                *rest,
            )
        elif name not in _BLIND and not name.endswith("_"):  # nor in place, nor an operator
            args = tree_map_only(Tensor, usual_order, args)
        return func(*args, **kwargs or {})


def usual_order(x: Tensor) -> Tensor:
    reordered = x.layout == torch.strided and x.is_contiguous(memory_format=torch.channels_last)
    return x.contiguous() if reordered else x
