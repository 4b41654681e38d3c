"""`NumPyClient`s for your own model and data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
from flwr.app import Context, Message, MessageType
from flwr.client import NumPyClient
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedbloom.algorithms.rule import LocalRule
from fedbloom.clients import loop, messages
from fedbloom.clients.hook import FitReply, LocalTraining, load_personal, rule_asked_for
from fedbloom.clients.kept import Kept
from fedbloom.clients.shortcut import Shortcut
from fedbloom.clients.state import StateStore
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import ProtocolError
from fedbloom.models import tensors, wrappers
from fedbloom.models.sgd import SGD
from fedbloom.tasks import batches, metrics
from fedbloom.tasks.collation import Collate
from fedbloom.tasks.objective import Forward, Loss, Objective


@dataclass(eq=False)
class TorchClient(NumPyClient):
    """Trains a PyTorch model by whichever algorithm the server asks for.

    `train_data` and `test_data` are map-style Datasets, or DataLoaders. `collate`, `forward`,
    `loss`, `augment` and `optimizer` are as the methods of a `Task`. The server's config can set
    `local-epochs` and `learning-rate`. The model trains on the device that it is on.
    """

    model: nn.Module
    train_data: Dataset[Any] | DataLoader[Any]
    test_data: Dataset[Any] | DataLoader[Any] | None = None
    _: KW_ONLY
    context: Context | StateStore | None = None  # needed by algorithms with client state
    local_epochs: int = 1
    batch_size: int = 32
    learning_rate: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 0.0
    collate: Collate | None = None
    forward: Forward | None = None
    loss: Loss = nn.functional.cross_entropy
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None
    augment: Callable[[Any], Any] | None = None  # applied to each training batch's inputs
    work_share: float = 1.0  # a straggler stops after this share of its steps
    kernels: bool = True  # as the setting
    personal: str | Sequence[str] = "none"  # as the setting. They stay in `context`
    head: Sequence[str] = ()  # the layers that give the output; by default the last one declared

    rule: ClassVar[str | None] = None  # if set, any other algorithm is refused

    def get_parameters(self, config: Config) -> list[Vector]:
        return [tensors.as_numpy(tensor).copy() for tensor in tensors.state_of(self.model).values()]

    def fit(self, parameters: list[Vector], config: Config) -> FitReply:
        if self.rule not in (None, asked := rule_asked_for(config)):
            raise ProtocolError(
                f"{type(self).__name__} runs {self.rule}, but the server asks for {asked}. Use "
                "fedbloom's strategy of that name, or TorchClient, which follows the server."
            )
        training, count, loss = self.trained(parameters, config)
        return training.reply(count, {"train-loss": loss, "steps": training.steps})

    def trained(
        self,
        parameters: list[Vector],
        config: Config,
        rule: type[LocalRule] | None = None,
        kept: Kept | None = None,
    ) -> tuple[LocalTraining[FitReply], int, float]:
        """The finished training, the number of examples, and their mean loss."""
        optimizers = self._optimizers(config)
        objective, sent = self._objective(), (parameters, config)
        own = self.augment or self.collate or isinstance(self.train_data, DataLoader)
        bound, watchful = self.max_grad_norm, bool(own) or not objective.stock
        with LocalTraining[FitReply](
            self.model,
            optimizers,
            sent,
            self.context,
            rule,
            personal=self.personal,
            objective=objective,
            kept=kept,
        ) as training:
            shortcut = Shortcut(objective, optimizers, training.follower, bound, watchful)
            loss = self._train(objective, optimizers, config, shortcut)
        return training, batches.count(self.train_data) if training.steps else 0, loss

    def _train(
        self,
        objective: Objective,
        optimizers: list[torch.optim.Optimizer],
        config: Config,
        shortcut: Shortcut,
    ) -> float:
        stream = self._batches(int(config.get("local-epochs", self.local_epochs)))
        return loop.train(objective, optimizers, stream, self.max_grad_norm, shortcut)

    def evaluate(self, parameters: list[Vector], config: Config) -> tuple[float, int, Config]:
        if self.test_data is None:
            raise ProtocolError("Give this client test_data, or the strategy fraction_evaluate=0.")
        tensors.load(self.model, parameters, messages.names_in(config))
        if self.context and self.personal != "none":
            load_personal(self.model, self.context)
        objective = self._objective()
        tally = metrics.evaluate(objective, self.test_data, self.collate, 4 * self.batch_size)
        scores = tally.scores()
        # A mean of the clients' F1 scores is not the federation's, so none is sent.
        accuracy: Config = {"accuracy": scores["accuracy"]} if "accuracy" in scores else {}
        return scores.get("loss", 0.0), tally.count, accuracy

    def answer(self, message: Message) -> Message:
        """Reply to a train or evaluate message of the Message API."""
        if message.metadata.message_type.startswith(MessageType.EVALUATE):
            loss, count, scores = self.evaluate(*messages.read(message))
            return messages.answer(message, None, count, {"loss": loss, **scores})
        return messages.answer(message, *self.fit(*messages.read(message)))

    def _objective(self) -> Objective:
        return Objective(self.model, self.loss, self.forward, self.kernels, self.head)

    def _optimizers(self, config: Config) -> list[torch.optim.Optimizer]:
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        if self.optimizer is None:
            rate, decay = float(config.get("learning-rate", self.learning_rate)), self.weight_decay
            return [SGD(trainable, rate, self.momentum, weight_decay=decay)]
        made = wrappers.listed(self.optimizer(trainable))
        if "learning-rate" in config:  # keep the groups' rates in proportion
            first = wrappers.real_optimizers(made)[0]
            wrappers.scale_rates(made, float(config["learning-rate"]) / first.defaults["lr"])
        return made

    def _batches(self, epochs: int) -> Iterator[batches.Batch]:
        data = self.train_data
        epoch: batches.Shuffled | batches.Loaded
        if isinstance(data, DataLoader):
            epoch = batches.Loaded(data, self.collate)
        else:
            no_singles = bool(loop.batch_norms(self.model))
            epoch = batches.Shuffled(data, self.batch_size, self.collate, no_singles)
        stream: Iterable[batches.Batch] = (batch for _ in range(epochs) for batch in epoch)
        if self.work_share < 1:
            stream = islice(stream, max(1, math.floor(self.work_share * epochs * len(epoch))))
        for inputs, targets, size in stream:
            yield batches.Batch(self.augment(inputs) if self.augment else inputs, targets, size)


class FedProxClient(TorchClient):
    """A `TorchClient` that insists on FedProx, fedbloom's or Flower's."""

    rule = "fedprox"


class ScaffoldClient(TorchClient):
    """A `TorchClient` that insists on SCAFFOLD. It needs `context`."""

    rule = "scaffold"


class FedNovaClient(TorchClient):
    """A `TorchClient` that insists on FedNova."""

    rule = "fednova"
