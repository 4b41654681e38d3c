"""The training loop that all algorithms share. They reach it through the optimizer's hooks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fedbloom.kernels import dense
from fedbloom.tasks.batches import Batch, to_device


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    loss_fn: Callable[[Any, Any], Tensor],
    max_grad_norm: float,
    plain: bool,
) -> tuple[float, int]:
    """Take a step on each batch. Returns the mean loss of an example, and the kernel's steps.

    `plain` says that no rule needs the gradients, so a kernel may do without them.
    """
    model.train()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    device = parameters[0].device
    norms = [norm for norm in batch_norms(model) if norm.training]
    kernel = dense.Steps.fitting(model, optimizer, loss_fn, max_grad_norm) if plain else None
    losses, sizes = [], []
    for batch in batches:
        if kernel and kernel.takes(batch[1]):
            kernel.step(*batch)
            continue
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
    if kernel and kernel.labels:
        losses.append(kernel.mean_loss())
        sizes.append(sum(map(len, kernel.labels)))
    if not sizes:
        return math.nan, 0
    values = torch.stack(losses).flatten().tolist()
    total = math.fsum(value * size for value, size in zip(values, sizes, strict=True))
    return total / sum(sizes), len(kernel.labels) if kernel else 0


def _clip(gradients: list[Tensor], bound: float) -> None:
    # `clip_grad_norm_` costs as much as a small model's step, and scales even when within bounds.
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm = math.hypot(*torch.stack(torch._foreach_norm(dense)).tolist())
    if norm > bound:
        torch._foreach_mul_(gradients, bound / norm if norm < math.inf else math.nan)
