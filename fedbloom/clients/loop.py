"""The training loop that all algorithms share. They reach it through the optimizer's hooks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbloom.algorithms.rule import LocalRule, Step
from fedbloom.clients.shortcut import Shortcut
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
    shortcut: Shortcut,
) -> float:
    """Take a step on each batch. Returns the mean loss of an example."""
    model = objective.model
    model.train()
    parameters = wrappers.parameters_of(wrappers.real_optimizers(optimizers))
    norms = [norm for norm in batch_norms(model) if norm.training]
    # Opacus, for one, has more to clear than the gradients.
    usual = (nn.Module.zero_grad, Optimizer.zero_grad)
    owners: list[Any] = [model, *optimizers]
    clearing = [o for o in owners if getattr(type(o), "zero_grad", None) not in usual]
    losses: list[tuple[Tensor | float, int]] = []
    for inputs, targets, size in batches:
        for parameter in parameters:
            parameter.grad = None
        if (value := shortcut.step(inputs, targets)) is not None:
            losses.append((value, size))
            continue
        inputs, targets = to_device(inputs, objective.device), to_device(targets, objective.device)
        for owner in clearing:
            owner.zero_grad()
        with _lone_example(norms) if size == 1 else nullcontext():
            loss, term = _losses(objective, shortcut.rule, inputs, targets)
            (loss if term is None else loss + term).backward()
        if max_grad_norm:
            clip([p.grad for p in parameters if p.grad is not None], max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
        if size:  # a Poisson sample may be empty
            losses.append((loss.detach(), size))
    examples = sum(size for _, size in losses)
    return math.fsum(float(loss) * size for loss, size in losses) / examples if losses else math.nan


def _losses(
    objective: Objective, rule: LocalRule, inputs: Any, targets: Any
) -> tuple[Tensor, Tensor | None]:
    """The batch's own loss, and the rule's term."""
    given = objective.inputs(inputs, targets)
    if not rule.adds_to_loss():
        return objective.loss(objective.output(given), targets), None
    step = Step(inputs, targets, *objective.tapped(given))
    return objective.loss(step.output, targets), rule.loss_term(step)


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


def clip(gradients: list[Tensor], bound: float) -> None:
    # `clip_grad_norm_` costs as much as a small model's step, and scales even when within bounds.
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norm = math.hypot(*torch.stack(torch._foreach_norm(dense)).tolist())
    if norm > bound:
        torch._foreach_mul_(gradients, bound / norm if norm < math.inf else math.nan)
