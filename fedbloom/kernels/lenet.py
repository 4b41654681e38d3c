"""A faster way to compute two convolutions like LeNet's on a CPU.

PyTorch's CPU convolutions are built for many channels, and LeNet has 6 and 16. Here a 5x5
convolution and the 2x2 pooling after it are one matrix product: a pooling window sees a 6x6 patch,
and the kernel at its four places in that patch makes four rows. The batch is the last axis, so
that every copy and comparison runs over long stretches of memory.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedbloom.kernels.layers import plain_layers

_where_positive = torch.ops.aten.threshold_backward  # (a, b, 0) -> a where b > 0, else 0


def fuse(model: nn.Module) -> bool:
    """Speed the model up if it begins with two such blocks and then flattens."""
    layers = plain_layers(model)
    fits = len(layers) > 6 and type(layers[6]) is nn.Flatten
    if fits := fits and _is_block(*layers[:3]) and _is_block(*layers[3:6]):
        vars(model)["forward"] = partial(_forward, layers)
    return fits


def _is_block(conv: Any, *rest: Any) -> bool:
    pool, relu = rest if type(rest[0]) is nn.MaxPool2d else rest[::-1]  # the two commute
    return (
        (type(conv), type(pool), type(relu)) == (nn.Conv2d, nn.MaxPool2d, nn.ReLU)
        and (conv.kernel_size, conv.stride, conv.dilation) == ((5, 5), (1, 1), (1, 1))
        and (conv.groups, conv.padding_mode, conv.bias is None) == (1, "zeros", False)
        and conv.padding in ((0, 0), (1, 1), (2, 2))
        and conv.out_channels <= 16  # with more, PyTorch's own is the faster
        and (pool.kernel_size, pool.stride, pool.padding, pool.dilation) == (2, 2, 0, 1)
        and not pool.ceil_mode
    )


def _forward(layers: list[Any], images: Tensor) -> Tensor:
    x = images.permute(2, 1, 3, 0)
    for conv in (layers[0], layers[3]):
        if pad := conv.padding[0]:
            x = nn.functional.pad(x, [0, 0, pad, pad, 0, 0, pad, pad])
        x = _ConvPoolReLU.apply(x.contiguous(), conv.weight, conv.bias)
    x = x.transpose(0, 1).flatten(0, 2).T
    for layer in layers[7:]:
        x = layer(x)
    return x


class _ConvPoolReLU(torch.autograd.Function):
    """On (height, channels, width, batch)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs, channels = weight.shape[:2]
        # Patches are copied out along the width only. Along the height they overlap in a view.
        strips = x.unfold(2, 6, 2).permute(0, 1, 4, 2, 3).contiguous()
        patches = strips.view(len(x) * channels * 6, -1).unfold(0, 36 * channels, 12 * channels).mT
        kernels = weight.new_zeros(2, 2, outputs, 6, channels, 6)
        _places(kernels).copy_(weight)
        z = torch.bmm(kernels.view(1, 4 * outputs, -1).expand(len(patches), -1, -1), patches)
        z = z.view(len(z), 2, 2, outputs, -1)
        rows = torch.maximum(z[:, 0], z[:, 1])
        y = torch.maximum(rows[:, 0], rows[:, 1]).add_(bias[:, None]).relu_()
        ctx.save_for_backward(patches, kernels, z[:, 1] - z[:, 0], rows[:, 1] - rows[:, 0], y)
        ctx.shapes = x.shape, strips.shape
        return y.view(len(y), outputs, -1, x.shape[3])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        patches, kernels, row_lead, column_lead, y = ctx.saved_tensors
        dy = _where_positive(grad.reshape(y.shape), y, 0)
        dz = _to_larger(_to_larger(dy, column_lead), row_lead).flatten(1, 3)
        dweight = _places(torch.bmm(patches, dz.mT).sum(0).T.reshape(kernels.shape)).sum((0, 1))
        dx = None
        if ctx.needs_input_grad[0]:
            dx, dstrips = (grad.new_zeros(shape) for shape in ctx.shapes)
            transposed = kernels.view(dz.shape[1], -1).T
            for i, row in enumerate(dz):
                dstrips[2 * i : 2 * i + 6].view(patches.shape[1:]).addmm_(transposed, row)
            for j in (0, 2, 4):  # two columns of every patch tile the width
                pairs = dstrips[:, :, j : j + 2].transpose(2, 3)
                dx[:, :, j : j + 2 * pairs.shape[2]].view(pairs.shape).add_(pairs)
        return dx, dweight, dy.sum((0, 2))


def _places(kernels: Tensor) -> Tensor:
    """The view whose [p, q] is the weight that lies at row p and column q of kernels[p, q]."""
    p, q, output, row, channel, column = kernels.stride()
    shape = (*kernels.shape[:3], kernels.shape[4], 5, 5)
    return kernels.as_strided(shape, (p + row, q + column, output, channel, row, column))


def _to_larger(grad: Tensor, lead: Tensor) -> Tensor:
    """The gradient of the larger of a pair, whose second leads by `lead`. Ties go to the first."""
    pair = grad.new_empty(len(grad), 2, *grad.shape[1:])
    _where_positive.grad_input(grad, lead, 0, grad_input=pair[:, 1])
    torch.sub(grad, pair[:, 1], out=pair[:, 0])
    return pair
