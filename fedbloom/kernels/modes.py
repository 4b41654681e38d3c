"""Two ways to speed up the convolutions of a model that is no chain, while its own code runs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PIECES = {torch.conv2d, functional.max_pool2d, torch.max_pool2d}


def ordinary(x: Any) -> bool:
    """Whether it is a float32 tensor on the CPU, and PyTorch would simply compute with it."""
    plain = type(x) is Tensor and x.dtype == torch.float32 and x.layout == torch.strided
    special = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    return plain and x.is_cpu and not (special or x.is_nested)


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
    """PyTorch is faster with the channels last in memory. This hides that order from the model."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d and len(args) > 1 and args[0].ndim == 4:
            # PyTorch then reorders the weight too, which does not pay if that is the larger.
            x, weight = args[:2]
            pays = len(x) * x.shape[2:].numel() > 2 * weight.shape[1:].numel()
            x = x.to(memory_format=torch.channels_last) if pays else x.contiguous()
            return func(x, *args[1:], **kwargs)
        if func is Tensor.view and not args[0].is_contiguous():
            with suppress(RuntimeError):
                return func(*args, **kwargs)
            return func(args[0].contiguous(), *args[1:], **kwargs)
        if func is functional.dropout and kwargs["training"] and not args[0].is_contiguous():
            mask = func(args[0].new_ones(args[0].shape), **kwargs)  # in the usual order
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        return func(*args, **kwargs)
