"""`local_training`: hangs the algorithm that the server asked for on any optimizer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar, overload

import numpy as np
import torch
from flwr.app import Context, Message
from torch import nn

from fedbloom.algorithms.fedavg import PlainSteps
from fedbloom.algorithms.rule import LocalRule, rule_named
from fedbloom.clients import messages
from fedbloom.clients.state import ContextStore, StateStore
from fedbloom.core import wire
from fedbloom.core.layout import Role
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import ProtocolError
from fedbloom.models import tensors

FitReply: TypeAlias = tuple[list[Vector], int, Config]
Sent: TypeAlias = tuple[list[Vector], Mapping[str, Any]]
ReplyT = TypeVar("ReplyT")


def rule_asked_for(config: Mapping[str, Any]) -> str:
    """Flower's own strategies name no rule: they are FedAvg, or FedProx if they send a mu."""
    proximal = "proximal-mu" in config or "proximal_mu" in config
    return str(config.get(wire.RULE, "fedprox" if proximal else "fedavg"))


class LocalTraining(Generic[ReplyT]):
    """One round on one client. See `local_training`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sent: Sent,
        context: Context | StateStore | None,
        rule: type[LocalRule] | None = None,
        wrap: Callable[..., Any] = lambda *reply: reply,
    ) -> None:
        self._model, self._optimizer, self._wrap = model, optimizer, wrap
        self._store = ContextStore(context) if isinstance(context, Context) else context
        self._arrays, self._config = sent
        self._kind = rule or rule_named(rule_asked_for(self._config))
        self.plain = self._kind is PlainSteps  # then nothing needs the gradients

    @property
    def steps(self) -> int:
        """Optimizer steps so far."""
        return self.rule.steps

    def __enter__(self) -> Self:
        loaded = tensors.load(self._model, self._arrays, messages.names_in(self._config))
        self._tensors, groups = loaded, self._optimizer.param_groups
        self._layout = tensors.layout_of(loaded, (p for group in groups for p in group["params"]))
        self._shared = tensors.Shared(self._layout.shared(loaded))
        self.rule = self._kind(self._shared, self._optimizer, self._config, self._store)
        with torch.no_grad():
            self.rule.begin()
        self._hook = self._optimizer.register_step_pre_hook(self._on_step)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def reply(self, num_examples: int, metrics: Mapping[str, Any] | None = None) -> ReplyT:
        """What to return to Flower, for a client that trained on `num_examples` examples."""
        metrics = dict(metrics or {})
        if wire.RULE not in self._config:  # a strategy that only averages, and wants a model
            arrays = [array.copy() for array in self._trained().values()]
        else:
            parts = self.parts(num_examples) or {"update": np.zeros(0)}
            arrays = list(parts.values())
            metrics |= {
                wire.RULE: self.rule.name,
                wire.STATE_TO: self._config[wire.STATE_TO],
                wire.TRAINABLE: self._layout.flags,
                wire.STATE_LOST: self.rule.lost_state,
                wire.PARTS: ",".join(parts),
            }
        reply: ReplyT = self._wrap(arrays, num_examples, metrics)
        return reply

    def parts(self, num_examples: int) -> dict[str, Vector]:
        """The vectors of the reply. This also stores the client's new state."""
        if num_examples <= 0:
            return {}
        if not self.steps and not self.plain:
            raise ProtocolError(
                f"The optimizer given to local_training took no step, so {self.rule.name} was "
                "not applied. Train with that same optimizer, inside the `with` block."
            )
        before, after = dict(zip(self._tensors, self._arrays, strict=True)), self._trained()
        for name in () if self.plain else self._layout.named(Role.FROZEN):
            if self._tensors[name].requires_grad and not np.array_equal(before[name], after[name]):
                raise ProtocolError(
                    f"{name} was trained, but not by the optimizer given to local_training, so "
                    f"{self.rule.name} was not applied to it. Use one optimizer, with groups."
                )
        self.rule.weight = wire.weight(num_examples, self._config[wire.WEIGHTING])
        changes = self._layout.changes(before, after, self._shared.dtype)
        parts = {**self.rule.reply(changes["update"]), "buffers": changes["buffers"]}
        self.rule.save_state()
        return parts

    def _trained(self) -> dict[str, Vector]:
        # A model may have replaced a buffer with a new tensor.
        state = self._model.state_dict() if "0" in self._layout.flags else self._tensors
        return {name: tensors.as_numpy(state[name]) for name in self._tensors}

    def _on_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self.plain:
            self.rule.steps += 1
            return None
        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "grad_scale"):
            raise ProtocolError(
                f"{self.rule.name} needs one true gradient a step. LBFGS has none, and a fused "
                "optimizer under a GradScaler hides it: use another optimizer, or fused=False."
            )
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._before_step()
            return None

        def with_rule() -> Any:  # with a closure, the gradient exists only once that has run
            loss = closure()
            self._before_step()
            return loss

        return args[:1], {**kwargs, "closure": with_rule}

    def _before_step(self) -> None:
        with torch.no_grad():
            self.rule.before_step()
        self.rule.steps += 1


@overload
def local_training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    received: Message,
    context: Context | StateStore | None,
) -> LocalTraining[Message]: ...


@overload
def local_training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    received: Sent,
    context: Context | StateStore | None,
) -> LocalTraining[FitReply]: ...


def local_training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    received: Message | Sent,
    context: Context | StateStore | None,
) -> LocalTraining[Any]:
    """Wrap your own training loop in the algorithm that the server asked for.

        with local_training(model, optimizer, message, context) as training:
            loss = train(model, optimizer, loader)
        return training.reply(len(loader.dataset), {"loss": loss})

    Entering loads the global model. `received` is the `Message`, or `(parameters, config)` in a
    `NumPyClient`; `reply` then gives a `Message`, or what `fit` returns.
    """
    if isinstance(received, Message):
        wrap = partial(messages.answer, received)
        return LocalTraining(model, optimizer, messages.read(received), context, wrap=wrap)
    return LocalTraining(model, optimizer, received, context)
