"""The training loop that all algorithms share. They reach it through the optimizer's hooks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fedbloom.tasks.batches import Batch, to_device


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    loss_fn: Callable[[Any, Any], Tensor],
    max_grad_norm: float,
) -> float:
    """Take a step on each batch. Returns the mean loss of an example."""
    model.train()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    device = parameters[0].device
    norms = [norm for norm in batch_norms(model) if norm.training]
    losses, sizes = [], []
    for batch in batches:
        inputs, targets = to_device(batch, device)
        for norm in norms:  # one example has no statistics of its own: use the running ones
            norm.training = len(targets) > 1
        for parameter in parameters:
            parameter.grad = None
        loss = loss_fn(model(inputs), targets)
        loss.backward()
        if max_grad_norm:
            _clip([p.grad for p in parameters if p.grad is not None], max_grad_norm)
        optimizer.step()
        losses.append(loss.detach())
        sizes.append(len(targets))
    if not sizes:
        return math.nan
    values = torch.stack(losses).flatten().tolist()
    return math.fsum(v * size for v, size in zip(values, sizes, strict=True)) / sum(sizes)


def _clip(gradients: list[Tensor], bound: float) -> None:
    # `clip_grad_norm_` costs as much as a small model's step, and scales even when within bounds.
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm = math.hypot(*torch.stack(torch._foreach_norm(dense)).tolist())
    if norm > bound:
        torch._foreach_mul_(gradients, bound / norm if norm < math.inf else math.nan)
