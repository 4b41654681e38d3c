"""`Task`: what a federation learns. The built-in data sets and models are one too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedbloom.models.sgd import SGD
from fedbloom.tasks import collation, objective

if TYPE_CHECKING:
    from fedbloom.data.examples import Split
    from fedbloom.data.schema import Schema
    from fedbloom.settings import Settings
    from fedbloom.tasks.survey import Survey


class Task(ABC):
    """Implement `model` and `train_data`; the rest is optional.

    Random numbers from torch, NumPy's global generator and `random` are seeded before each call,
    so every process sees the same model and data. Each client has a seed of its own: draw a split
    that all clients must share in `__init__`, or with your own generator.
    """

    max_grad_norm: float = 0.0  # the default of the setting; the right bound depends on the loss
    classes: Sequence[str] = ()  # the labels' names, for tables and plots
    settings: "Settings"  # the run's, set before any method is called
    site_data: Path | None = None  # at a real site, the `data` of its site.toml
    by_site: bool = False  # whether its clients are real sites, or are simulated as such
    evaluation_batch_size: int = 0  # at most; 0 is four times batch-size
    data_schema: "Schema | None" = None  # what inputs and outputs mean, for data.json and predict
    data_account: Sequence[str] = ()  # lines on how the data was read, shown before round 1

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model."""

    @abstractmethod
    def train_data(self, client_id: int) -> Dataset[Any]:
        """A client's examples. A `TensorDataset` is the fastest."""

    def test_data(self) -> Dataset[Any] | None:
        """The server's test set."""
        return None

    def collate(self, examples: list[Any]) -> tuple[Any, Any]:
        """A batch's (inputs, targets). By default the examples are stacked."""
        return collation.as_pair(collation.stack(examples))

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """A batch's output: model(inputs), or model(**inputs) or model(*inputs) where that fits."""
        return objective.forward(model, inputs)

    def loss(self, output: Any, target: Any) -> Tensor:
        """The mean loss over a batch. By default the cross-entropy of the output or its logits."""
        return objective.cross_entropy(output, target)

    def metrics(self, output: Any, target: Any) -> Mapping[str, float | Tensor]:
        """Further metrics, each of the examples that it is given: a batch or a whole set."""
        return {}

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """A new optimizer, for one client and one round. What it does not hold is frozen."""
        s = self.settings
        return SGD(parameters, s.learning_rate, s.momentum, weight_decay=s.weight_decay)

    def augment(self, inputs: Any) -> Any:
        """Change a training batch's inputs at random."""
        return inputs

    def patients(self, client_id: int) -> Any:
        """Whose each of a client's examples is, if some share one. Privacy then counts those."""
        return None

    def holdout_split(self, client_id: int) -> "Split | None":
        """Which examples a client trains on and holds out, if not by lot. See `Survey.held_out`."""
        return None

    def survey_data(self) -> "Survey | None":
        """All clients' sizes and a checksum, if they can be had without loading each client."""
        return None


def own_method(task: Task, name: str) -> Any:
    """The task's method, or None if it keeps the default."""
    method = getattr(task, name)
    return None if getattr(method, "__func__", None) is getattr(Task, name) else method
