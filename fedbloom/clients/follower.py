"""Calls a rule once before each real step of an optimizer, and tells it what that step trains."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from fedbloom.algorithms.rule import Correction, LocalRule
from fedbloom.clients.rewind import Rewind
from fedbloom.models import wrappers

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
_SEARCHING: set["Follower"] = set()


class Follower:
    """`begin` is called when the first optimizer is known."""

    def __init__(
        self, rule: LocalRule, plain: bool, begin: Callable[[], Correction], own_loop: bool
    ) -> None:
        self.rewind = Rewind(rule) if own_loop and rule.path_counts else None
        self.rule, self._plain, self._begin, self.correction = rule, plain, begin, Correction()
        self._positions: dict[Optimizer, dict[int, int]] = {}  # in the rule, of what each may train
        self._depths: Counter[Optimizer] = Counter()  # how many of its `step`s are running
        self._handles: list[RemovableHandle] = []

    def start(self, optimizers: list[Optimizer] | None) -> None:
        """Without optimizers, it follows any that steps one of the rule's parameters."""
        if optimizers is None:
            _offer_all_optimizers()
            _SEARCHING.add(self)
        for optimizer in optimizers or ():
            self.follow(optimizer)

    def stop(self) -> None:
        _SEARCHING.discard(self)
        for handle in self._handles:
            handle.remove()

    def follow(self, optimizer: Optimizer) -> None:
        if optimizer in self._positions:
            return
        helpers = set(map(id, wrappers.parameters_of(wrappers.optimizers_inside(optimizer))))
        positions = {id(p): i for i, p in enumerate(self.rule.parameters) if id(p) not in helpers}
        if positions.keys().isdisjoint(map(id, wrappers.parameters_of([optimizer]))):
            return
        if not self._positions:
            self.rule.optimizer = optimizer
            self.correction = self._begin()
        self._positions[optimizer] = positions
        if self.rewind:
            self._handles.append(optimizer.register_step_post_hook(self.rewind.mark))
        if len(_steps(type(optimizer))) == 1:  # type: ignore[arg-type]
            self._handles.append(optimizer.register_step_pre_hook(self._on_step))
        else:
            self._handles.append(optimizer.register_step_pre_hook(self._on_nested_step))
            self._handles.append(optimizer.register_step_post_hook(self._after_nested_step))

    def _on_nested_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        """A subclass may clip or replace the gradients before `super().step()`: wait for that."""
        self._depths[optimizer] += 1
        depth = 1 if self._plain else _working_depth(type(optimizer))  # type: ignore[arg-type]
        return self._on_step(optimizer, args, kwargs) if self._depths[optimizer] == depth else None

    def _after_nested_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depths[optimizer] -= 1

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        if self._plain:
            self.rule.steps += 1
            return None
        self.rule.check(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._apply(optimizer)
            return None

        def with_rule() -> Any:  # with a closure, the gradient exists only once that has run
            loss = closure()
            self._apply(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": with_rule}
        return (args[0], with_rule, *args[2:]), kwargs

    def _apply(self, optimizer: Optimizer) -> None:
        """A group without any gradient is idle. In the others, no gradient means one of zero."""
        if self.rewind:
            self.rewind.catch_up(self.rule.parameters)
        rule, positions = self.rule, self._positions[optimizer]
        rule.stepping = {
            positions[id(p)]: group
            for group in optimizer.param_groups
            if any(p.grad is not None for p in group["params"])
            for p in group["params"]
            if id(p) in positions and (p.requires_grad or p.grad is not None)
        }
        with torch.no_grad():
            if self.correction:
                self.correction.apply(rule.parameters, rule.gradients())
            self.count(optimizer, rule.stepping)

    def count(self, optimizer: Optimizer, stepping: dict[int, dict[str, Any]]) -> None:
        """Tell the rule of a step whose gradients have had their correction."""
        rule = self.rule
        rule.optimizer, rule.stepping = optimizer, stepping
        rule.before_step()
        rule.steps += 1
        for position in rule.stepping:
            rule.parameter_steps[position] += 1


@cache
def _offer_all_optimizers() -> None:
    """Once, for good: removing a global hook would break a step that another thread is in."""

    def offer(optimizer: Optimizer, *_: Any) -> None:
        for follower in _SEARCHING.copy():
            for real in wrappers.real_optimizers(optimizer):
                follower.follow(real)  # PyTorch runs an optimizer's own hooks after this one

    register_optimizer_step_pre_hook(offer)


@cache
def _steps(kind: type) -> list[Any]:
    """The `step` of an optimizer's class and those that it overrides, all made to run hooks."""
    owners: list[Any] = [b for b in kind.__mro__ if "step" in vars(b) and b is not Optimizer]
    for owner in owners:
        if not getattr(owner.step, "hooked", False):  # PyTorch does so for a class's first object
            owner.step = Optimizer.profile_hook_step(owner.step)
            owner.step.hooked = True
    return list(dict.fromkeys(inspect.unwrap(owner.step) for owner in owners))


@cache
def _working_depth(kind: type) -> int:
    """How deep the first `step` lies whose code does not name a parent's.

    If one names it and never calls it, no step is seen, and the reply is refused for that.
    """
    parents = {"super", *(base.__name__ for base in kind.__mro__[1:])}
    for depth, step in enumerate(_steps(kind)[:-1], 1):
        names = step.__code__.co_names
        if "step" not in names or parents.isdisjoint(names):
            return depth
    return len(_steps(kind))
