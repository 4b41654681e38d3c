"""`local_training`: hangs the algorithm that the server asked for on any optimizer."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeAlias, TypeVar, overload

import numpy as np
import torch
from flwr.app import Context, Message
from torch import nn

from fedbloom.clients import fednova, fedprox, messages, scaffold, tensors  # noqa: F401
from fedbloom.clients.rule import RULES, LocalRule
from fedbloom.clients.state import ContextStore, StateStore
from fedbloom.core import wire
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import ProtocolError

Fit: TypeAlias = tuple[list[Vector], int, Config]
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
        store: StateStore | None,
        wrap: Callable[[list[Vector], int, Config], ReplyT],
    ) -> None:
        self._model, self._optimizer, self._store, self._wrap = model, optimizer, store, wrap
        self._arrays, self._config = sent

    @property
    def steps(self) -> int:
        """Optimizer steps so far."""
        return self.rule.steps

    def __enter__(self) -> Self:
        name = rule_asked_for(self._config)
        if name not in RULES:
            raise ProtocolError(
                f"The server asks for the rule {name!r}. Import the module that defines it in "
                "your client app."
            )
        self._tensors = tensors.load(self._model, self._arrays, messages.names_in(self._config))
        self._trainable = tensors.Trainable(list(self._tensors.values()), self._optimizer)
        self.rule = RULES[name](self._trainable, self._optimizer, self._config, self._store)
        with torch.no_grad():
            self.rule.begin()
        self._hook = self._optimizer.register_step_pre_hook(self._on_step)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def reply(self, num_examples: int, metrics: Mapping[str, Any] | None = None) -> ReplyT:
        """What to return to Flower, for a client that trained on `num_examples` examples."""
        metrics = dict(metrics or {})
        if "0" in self._trainable.flags:  # a model may have replaced a buffer with a new tensor
            state = self._model.state_dict(keep_vars=True)
            self._tensors = {name: state[name] for name in self._tensors}
        if wire.RULE not in self._config:  # a strategy that only averages, and wants a model
            trained = [tensors.as_numpy(tensor).copy() for tensor in self._tensors.values()]
            return self._wrap(trained, num_examples, metrics)
        self.rule.weight = wire.weight(num_examples, self._config[wire.WEIGHTING])
        parts = self._parts() if num_examples > 0 else {}
        metrics |= {
            wire.RULE: self.rule.name,
            wire.STATE_TO: self._config[wire.STATE_TO],
            wire.TRAINABLE: self._trainable.flags,
            wire.STATE_LOST: self.rule.lost_state,
            wire.PARTS: ",".join(parts or ["update"]),
        }
        return self._wrap(list(parts.values()) or [np.zeros(0)], num_examples, metrics)

    def _parts(self) -> dict[str, Vector]:
        plain = type(self.rule) is LocalRule
        if not self.steps and not plain:
            raise ProtocolError(
                f"The optimizer given to local_training took no step, so {self.rule.name} was "
                "not applied. Train with that same optimizer, inside the `with` block."
            )
        update, before, after = np.empty(self._trainable.size, self._trainable.dtype), [], []
        rest = update
        entries = zip(self._tensors.items(), self._arrays, self._trainable.flags, strict=True)
        for (name, tensor), x, flag in entries:
            if flag == "1":
                out, rest = rest[: x.size].reshape(x.shape), rest[x.size :]
                np.subtract(x, tensors.as_numpy(tensor), out=out, dtype=update.dtype)
                continue
            before.append(x)
            after.append(tensors.as_numpy(tensor))
            trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if trained and not plain and not np.array_equal(x, after[-1]):
                raise ProtocolError(
                    f"{name} was trained, but not by the optimizer given to local_training, so "
                    f"{self.rule.name} was not applied to it. Use one optimizer, with groups."
                )
        parts = {**self.rule.reply(update), "buffers": wire.difference(before, after)}
        self.rule.save_state()
        return parts

    def _on_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if type(self.rule) is LocalRule:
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
) -> LocalTraining[Fit]: ...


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
    store = ContextStore(context) if isinstance(context, Context) else context
    if isinstance(received, Message):
        sent = messages.read(received)
        return LocalTraining(
            model, optimizer, sent, store, lambda *fit: messages.answer(received, *fit)
        )
    return LocalTraining(model, optimizer, received, store, lambda *fit: fit)
