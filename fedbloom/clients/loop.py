"""The training loop that all algorithms share. They reach it through the optimizer's hooks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbloom.kernels import dense
from fedbloom.models import wrappers
from fedbloom.tasks.batches import Batch
from fedbloom.tasks.collation import to_device
from fedbloom.tasks.objective import Objective


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [
        m
        for m in model.modules()
        if isinstance(m, nn.modules.batchnorm._BatchNorm)
        or (isinstance(m, torch.jit.ScriptModule) and "BatchNorm" in str(m.original_name))
    ]


def train(
    objective: Objective,
    optimizers: list[Optimizer],
    batches: Iterable[Batch],
    max_grad_norm: float,
    plain: bool,
) -> tuple[float, int]:
    """Take a step on each batch. Returns the mean loss of an example, and the kernel's steps.

    `plain` says that no rule needs the gradients, so a kernel may do without them.
    """
    model = objective.model
    model.train()
    parameters = wrappers.parameters_of(wrappers.real_optimizers(optimizers))
    norms = [norm for norm in batch_norms(model) if norm.training]
    # Opacus, for one, has more to clear than the gradients.
    usual = (nn.Module.zero_grad, Optimizer.zero_grad)
    owners: list[Any] = [model, *optimizers]
    clearing = [o for o in owners if getattr(type(o), "zero_grad", None) not in usual]
    bare = plain and objective.stock and len(optimizers) == 1
    kernel = dense.Steps.fitting(model, optimizers[0], max_grad_norm) if bare else None
    losses, sizes = [], []
    for inputs, targets, size in batches:
        if kernel and kernel.takes(targets):
            kernel.step(inputs, targets)
            continue
        inputs, targets = to_device(inputs, objective.device), to_device(targets, objective.device)
        for owner in clearing:
            owner.zero_grad()
        for parameter in parameters:
            parameter.grad = None
        with _lone_example(norms) if size == 1 else nullcontext():
            loss = objective.loss(objective.output(objective.inputs(inputs, targets)), targets)
            loss.backward()
        if max_grad_norm:
            _clip([p.grad for p in parameters if p.grad is not None], max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
        if size:  # a Poisson sample may be empty
            losses.append(loss.detach())
            sizes.append(size)
    if kernel and kernel.labels:
        losses.append(kernel.mean_loss())
        sizes.append(sum(map(len, kernel.labels)))
    if not sizes:
        return math.nan, 0
    values = torch.stack(losses).flatten().tolist()
    total = math.fsum(value * size for value, size in zip(values, sizes, strict=True))
    return total / sum(sizes), len(kernel.labels) if kernel else 0


@contextmanager
def _lone_example(norms: list[nn.Module]) -> Iterator[None]:
    """A BatchNorm that then sees one value a channel has no statistics: use the running ones."""

    def choose(norm: nn.Module, inputs: Any) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(choose))
            stack.callback(norm.train)
        yield


def _clip(gradients: list[Tensor], bound: float) -> None:
    # `clip_grad_norm_` costs as much as a small model's step, and scales even when within bounds.
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm = math.hypot(*torch.stack(torch._foreach_norm(dense)).tolist())
    if norm > bound:
        torch._foreach_mul_(gradients, bound / norm if norm < math.inf else math.nan)
