"""Takes a client's step with the kernels alone, where that is the step that PyTorch would take."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedbloom.algorithms.rule import Step
from fedbloom.clients.follower import Follower
from fedbloom.core.wire import Vector
from fedbloom.kernels.layer import flat
from fedbloom.models.sgd import SGD
from fedbloom.tasks.collation import to_device
from fedbloom.tasks.objective import Objective

if TYPE_CHECKING:
    from fedbloom.kernels.chain import Chain
    from fedbloom.kernels.descent import Descent


class Shortcut:
    """`watchful` says that code of the user's runs between steps, and may change the model."""

    def __init__(
        self,
        objective: Objective,
        optimizers: list[Optimizer],
        follower: Follower,
        bound: float,
        watchful: bool,
    ) -> None:
        self._objective, self._optimizers = objective, optimizers
        self._follower, self._bound, self._watchful = follower, bound, watchful
        self.rule, self._tapped = follower.rule, follower.rule.adds_to_loss()
        self._chains: dict[object, Chain | None] = {}

    def step(self, inputs: Any, targets: Any) -> float | None:
        """The batch's loss, or None if the step is left to autograd and the optimizer."""
        chain = self._chain(inputs) if type(inputs) is Tensor and not inputs.requires_grad else None
        if not (chain and self._descent and self._descent.takes(chain)):
            return None
        if self._watchful and not self._descent.is_current():
            return None
        from fedbloom.kernels.entropy import cross_entropy

        if self._objective.stock:
            output, kept = chain.forward(inputs)
            found = cross_entropy(chain, output, targets) or self._any_loss(chain, output, targets)
        else:
            random, own = torch.get_rng_state(), None
            output, kept = chain.forward(inputs)
            # The user's loss may need the graph that leads to the output, or replace a weight.
            with suppress(RuntimeError):
                own = self._any_loss(chain, output, targets)
            if own is None or not self._descent.is_current():
                torch.set_rng_state(random)
                self._descent.undo()
                self._descent = None
                return None
            found = own
        if self._watchful:
            self._descent.read_rates()
        loss, gradient = found
        if self._tapped:
            gradient = gradient + self._of_term(chain, chain.tapped(kept), inputs, targets, output)
        self._descent.step(chain, kept, gradient, self._bound)
        self._follower.count(self._optimizers[0], self._groups)
        return loss

    def _chain(self, inputs: Tensor) -> "Chain | None":
        kind = inputs.shape, inputs.dtype, inputs.layout, inputs.is_cpu
        if kind not in self._chains or self._watchful:
            self._chains[kind] = self._objective.chain(inputs, self._tapped)
        return self._chains[kind]

    def _any_loss(self, chain: "Chain", output: Vector, targets: Any) -> tuple[float, Vector]:
        """Autograd goes from the loss to the output, and no further."""
        leaf = torch.from_numpy(output.reshape(chain.shape)).requires_grad_()
        loss = self._objective.loss(chain.ended(leaf.clone()), to_device(targets, leaf.device))
        loss.backward()
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return loss.item(), gradient.contiguous().numpy().reshape(-1)

    def _of_term(
        self, chain: "Chain", tap: list[Vector], inputs: Tensor, targets: Any, output: Vector
    ) -> Vector | float:
        """The gradient of the rule's term by the output. That by the features goes to the tap."""
        leaf = torch.from_numpy(output.reshape(chain.shape)).requires_grad_()
        features = torch.from_numpy(tap[0].reshape(len(inputs), -1)).requires_grad_()
        term = self.rule.loss_term(Step(inputs, targets, chain.ended(leaf), features))
        if term is not None and term.requires_grad:
            term.backward()
        if features.grad is not None:
            tap.append(flat(features.grad.contiguous()))
        return 0.0 if leaf.grad is None else flat(leaf.grad.contiguous())

    @cached_property
    def _groups(self) -> dict[int, dict[str, Any]]:
        groups = {
            id(p): group for group in self._optimizers[0].param_groups for p in group["params"]
        }
        return {i: groups[id(p)] for i, p in enumerate(self._follower.rule.parameters)}

    @cached_property
    def _descent(self) -> "Descent | None":
        from fedbloom.kernels.descent import Descent

        (optimizer, *others), rule = self._optimizers, self._follower.rule
        if others or type(optimizer) not in (SGD, torch.optim.SGD) or rule.uses_gradients():
            return None
        hooks = [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]
        unusual = (
            len(hooks) > 1  # one is the follower's
            or sum(len(g["params"]) for g in optimizer.param_groups) != len(rule.parameters)
            or not all(p.requires_grad for p in rule.parameters)
            or "step" in vars(optimizer)
            or any(g["nesterov"] or g["dampening"] or g["maximize"] for g in optimizer.param_groups)
            or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in rule.parameters)
        )
        if unusual or not self._follower.correction.is_like(rule.parameters):
            return None
        return Descent(optimizer, rule.parameters, self._groups, self._follower.correction)
