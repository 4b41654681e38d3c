"""`local_training`: hangs the algorithm that the server asked for on any optimizer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, Generic, Self, TypeAlias, TypeVar, overload

import numpy as np
import torch
from flwr.app import Context, Message
from torch import nn

from fedbloom.algorithms.fedavg import PlainSteps
from fedbloom.algorithms.rule import Correction, LocalRule, rule_named
from fedbloom.clients import messages
from fedbloom.clients.follower import Follower
from fedbloom.clients.kept import Kept
from fedbloom.clients.state import ContextStore, StateStore
from fedbloom.clients.terms import Frozen
from fedbloom.core import wire
from fedbloom.core.layout import Role
from fedbloom.core.wire import Config, Model, Vector
from fedbloom.errors import ProtocolError
from fedbloom.models import personal as own
from fedbloom.models import tensors, wrappers
from fedbloom.tasks.objective import Objective, cross_entropy

FitReply: TypeAlias = tuple[list[Vector], int, Config]
Sent: TypeAlias = tuple[list[Vector], Mapping[str, Any]]
Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None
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
        optimizer: Optimizers,
        sent: Sent,
        context: Context | StateStore | None,
        rule: type[LocalRule] | None = None,
        wrap: Callable[..., Any] = lambda *reply: reply,
        personal: str | Sequence[str] = "none",
        objective: Objective | None = None,
        kept: Kept | None = None,
    ) -> None:
        """Without an `objective`, the loop is the user's own. Who gives `kept` must save it."""
        self._model, self._wrap, self._objective = model, wrap, objective
        self._personal = own.find(model, personal, objective.head if objective else ())
        self._optimizers = None if optimizer is None else wrappers.real_optimizers(optimizer)
        self._store = ContextStore(context) if isinstance(context, Context) else context
        self._arrays, self._config = sent
        self._kind = rule or rule_named(rule_asked_for(self._config))
        self._plain = self._kind is PlainSteps  # then nothing needs the gradients
        self.kept = kept or Kept(self._store)
        if self._kind.adds_to_loss() and objective is None:
            raise ProtocolError(
                f"{self._kind.name} adds a term to the loss, which your own loop would leave out. "
                "Use fedbloom.clients.TorchClient."
            )

    @property
    def steps(self) -> int:
        """Steps so far, of all optimizers together."""
        return self.rule.steps

    def __enter__(self) -> Self:
        model, given = self._model, self._optimizers
        self._tensors = tensors.load(model, self._arrays, messages.names_in(self._config))
        self._loaded = [*self._tensors.values()]
        trained = model.parameters() if given is None else wrappers.parameters_of(given)
        self._layout = tensors.layout_of(self._tensors, trained)
        ruled = self._layout.shared(self._tensors)
        if self._personal:
            names = (name for name, tensor in self._tensors.items() if id(tensor) in self._personal)
            self._layout = self._layout.with_personal(names)
            ruled = ruled if self._kind.covers_personal else self._layout.shared(self._tensors)
            own.restore(model, self.kept.values.get(own.KEY, {}))
        self._shared = tensors.Shared(ruled)
        self.rule = self._kind(self._shared, self._config, self._store)
        self._offer(self.rule)
        self.follower = Follower(self.rule, self._plain, self._begin, self._objective is None)
        self.follower.start(given)
        return self

    def __exit__(self, *_: object) -> None:
        self.follower.stop()

    def reply(self, num_examples: int, metrics: Mapping[str, Any] | None = None) -> ReplyT:
        """What to return to Flower, for a client that trained on `num_examples` examples."""
        metrics = dict(metrics or {})
        if wire.RULE not in self._config:  # a strategy that only averages, and wants a model
            after, sent = self._trained(), dict(zip(self._tensors, self._arrays, strict=True))
            after |= {name: sent[name] for name in self._keep(after)}
            arrays = [array.copy() for array in after.values()]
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
        before, after = dict(zip(self._tensors, self._arrays, strict=True)), self._trained()
        if not self._plain:
            self._check_followed(before)
        if self.follower.rewind:
            now = dict(zip(map(id, self._loaded), self._tensors.values(), strict=True))
            self.follower.rewind.catch_up([now[id(p)] for p in self.rule.parameters])
        self.rule.weight = wire.weight(num_examples, self._config[wire.WEIGHTING])
        changes = self._layout.changes(before, after, self._shared.dtype)
        parts = {**self.rule.reply(changes["update"]), "buffers": changes["buffers"]}
        self.rule.save_state()
        self._keep(after)
        return parts

    def _keep(self, trained: Model) -> list[str]:
        """Returns the names of the personal tensors."""
        if names := self._layout.named(Role.PERSONAL):
            self.kept.values[own.KEY] = {name: trained[name].copy() for name in names}
        if self.kept.version is None:
            self.kept.save()
        return names

    def _offer(self, rule: LocalRule) -> None:
        state, arrays, parameters = self._tensors, self._arrays, self._shared.parameters

        def global_parameters() -> list[torch.Tensor]:
            sent = dict(zip(map(id, state.values()), arrays, strict=True))
            return [torch.empty_like(p).copy_(torch.from_numpy(sent[id(p)])) for p in parameters]

        offered = {
            "model": self._model,
            "_kept": self.kept,
            "global_parameters": global_parameters,
            "snapshot": lambda: {name: tensors.as_numpy(t).copy() for name, t in state.items()},
            "frozen": Frozen(self._objective or Objective(self._model, cross_entropy, None)),
        }
        # A user's rule may have a member of its own by such a name.
        vars(rule).update({name: it for name, it in offered.items() if not hasattr(rule, name)})

    def _begin(self) -> Correction:
        """A loop that makes its optimizer may first move the model to a device, or change it.

        So the rule begins only at that optimizer's first step, and is shown the global model.
        """
        late = self._optimizers is None and not self._plain
        sent = dict(zip(self._tensors, self._arrays, strict=True))
        names = self._layout.named(Role.SHARED) if late else []
        now = {name: self._tensors[name].data.clone() for name in names}
        for name in names:  # through `data`, which leaves the loop's graphs valid
            self._tensors[name].data.copy_(torch.from_numpy(sent[name]))
        with torch.no_grad():
            self.rule.begin()
            correction = self.rule.declare_correction()
        for name, value in now.items():
            self._tensors[name].data.copy_(value)
        return correction

    def _trained(self) -> dict[str, Vector]:
        if not {*map(id, tensors.state_of(self._model).values())} >= {*map(id, self._loaded)}:
            self._tensors = tensors.named(self._model, [*self._tensors])  # some were replaced
            if [t.shape for t in self._tensors.values()] != [t.shape for t in self._loaded]:
                raise ProtocolError("The model's shapes changed in training: it fits no other now.")
        return {name: tensors.as_numpy(tensor) for name, tensor in self._tensors.items()}

    def _check_followed(self, before: Model) -> None:
        """The rule must have seen all the training that there was."""
        rule, which = self.rule, "an optimizer of this model"
        advice = "Train that very model, inside the `with` block."
        if self._optimizers is not None:
            which = "the optimizer given to local_training"
            advice = "Use it inside the `with` block, or pass None if your loop makes its own."
        if not self.steps:
            raise ProtocolError(f"{rule.name} was not applied, as {which} took no step. {advice}")
        stepped = set(map(id, compress(rule.parameters, rule.parameter_steps))) | self._personal
        for (name, tensor), loaded in zip(self._tensors.items(), self._loaded, strict=True):
            if tensor.requires_grad and id(loaded) not in stepped:
                began = torch.from_numpy(before[name]).to(tensor)
                if not torch.equal(began, tensor):
                    raise ProtocolError(
                        f"{name} was trained, but not by {which}, so {rule.name} was not applied "
                        "to it. Pass all optimizers, and replace or unfreeze layers before the "
                        "`with` block. If it changes by other means, turn its requires_grad off."
                    )


@overload
def local_training(
    model: nn.Module,
    optimizer: Optimizers,
    received: Message,
    context: Context | StateStore | None,
    personal: str | Sequence[str] = "none",
) -> LocalTraining[Message]: ...


@overload
def local_training(
    model: nn.Module,
    optimizer: Optimizers,
    received: Sent,
    context: Context | StateStore | None,
    personal: str | Sequence[str] = "none",
) -> LocalTraining[FitReply]: ...


def local_training(
    model: nn.Module,
    optimizer: Optimizers,
    received: Message | Sent,
    context: Context | StateStore | None,
    personal: str | Sequence[str] = "none",
) -> LocalTraining[Any]:
    """Wrap your own training loop in the algorithm that the server asked for.

        with local_training(model, optimizer, message, context) as training:
            loss = train(model, optimizer, loader)
        return training.reply(len(loader.dataset), {"loss": loss})

    Entering loads the global model. `optimizer` may be a list, or None if the block makes its
    own. `received` is the `Message`, or `(parameters, config)` in a `NumPyClient`; `reply` then
    gives a `Message`, or what `fit` returns. The `personal` tensors stay in `context`.
    """
    if isinstance(received, Message):
        wrap = partial(messages.answer, received)
        sent = messages.read(received)
        return LocalTraining(model, optimizer, sent, context, wrap=wrap, personal=personal)
    return LocalTraining(model, optimizer, received, context, personal=personal)


def load_personal(model: nn.Module, context: Context | StateStore) -> None:
    """Put this client's personal tensors into a model that holds the global one."""
    store = ContextStore(context) if isinstance(context, Context) else context
    own.restore(model, Kept(store).values.get(own.KEY, {}))
