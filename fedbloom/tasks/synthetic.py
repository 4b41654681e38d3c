"""FedProx's synthetic(a, b) data (Li et al., MLSys 2020), made client by client on demand."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedbloom import seeds
from fedbloom.data.examples import checksum
from fedbloom.data.schema import Schema
from fedbloom.errors import SettingsError
from fedbloom.models import named
from fedbloom.settings import Settings
from fedbloom.tasks.batches import Resident
from fedbloom.tasks.supervised import BuiltInTask
from fedbloom.tasks.survey import PLOTTED_CLIENTS, Survey

_FEATURES, _CLASSES, _TEST_CLIENTS = 60, 10, 100


class Synthetic(BuiltInTask):
    """Client k labels x ~ N(v_k, diag(j^-1.2)) by argmax(W_k x + b_k).

    W_k and b_k ~ N(u_k, 1) with u_k ~ N(0, a), and v_k ~ N(B_k, 1) with B_k ~ N(0, b).
    """

    def __init__(self, settings: Settings, stored: Schema | None = None) -> None:
        if settings.partition not in ("auto", "dirichlet"):
            raise SettingsError("The synthetic data makes its own clients: do not set partition.")
        if settings.model == "auto":
            settings = settings.replace(model="logistic")
        classes = tuple(map(str, range(_CLASSES)))
        schema = Schema(classes=classes, shape=(_FEATURES,))
        super().__init__(settings, named.fit(schema, settings, stored))
        rng = seeds.generator(settings.seed, "synthetic sizes")
        self._sizes = 50 + rng.lognormal(4, 2, settings.num_clients).astype(np.int64)
        self._train_sizes = self._sizes * 9 // 10

    def train_data(self, client_id: int) -> Resident:
        inputs, labels = self._examples(client_id)
        return Resident(
            int(self._train_sizes[client_id]),
            lambda rows: (self.with_noise(inputs[rows], client_id), labels[rows]),
        )

    def test_data(self) -> TensorDataset:
        clients = enumerate(self._train_sizes[:_TEST_CLIENTS])
        rests = [[part[size:] for part in self._examples(client)] for client, size in clients]
        return TensorDataset(*(torch.cat(parts) for parts in zip(*rests, strict=True)))

    def survey_data(self) -> Survey:
        plotted = enumerate(self._train_sizes[:PLOTTED_CLIENTS])
        labels = [self._examples(client)[1][:size].numpy() for client, size in plotted]
        return Survey(self._train_sizes, labels, checksum(self._sizes))

    def _examples(self, client: int) -> tuple[Tensor, Tensor]:
        s, rng = self.settings, seeds.generator(self.settings.seed, "synthetic", client)
        u, centre = rng.normal(0, np.sqrt([s.synthetic_alpha, s.synthetic_beta]))
        weights, biases = rng.normal(u, 1, (_FEATURES, _CLASSES)), rng.normal(u, 1, _CLASSES)
        mean, deviation = rng.normal(centre, 1, _FEATURES), np.arange(1, _FEATURES + 1) ** -0.6
        inputs = torch.from_numpy(rng.normal(mean, deviation, (self._sizes[client], _FEATURES)))
        scores = inputs @ torch.from_numpy(weights) + torch.from_numpy(biases)
        return inputs.float(), scores.argmax(1)
