"""MNIST in the setting of ByzFL's benchmark: one step a round, with momentum between rounds."""

from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import MNIST

from fedbloom import Task
from fedbloom.clients import LocalRule
from fedbloom.method import method_for
from fedbloom.strategies import FedAvg

HONEST = 10


class KeptMomentum(LocalRule):
    name = "kept momentum"

    def reply(self, update):
        self.kept["m"] = 0.9 * self.kept.get("m", np.float32(0)) + 0.1 * update
        return {"update": self.kept["m"]}


class WithMomentum(FedAvg):
    rule = "kept momentum"


class OneBatch(Dataset):
    """An epoch is one batch, drawn anew from the client's rows."""

    def __init__(self, whole, rows, size):
        self.whole, self.rows, self.size = whole, rows, size

    def __len__(self):
        return self.size

    def __getitem__(self, _):
        return self.whole[self.rows[torch.randint(len(self.rows), ())]]


class Iid(Task):
    mixed = 1.0  # the share of the data that is dealt at random. The rest is sorted by label

    def model(self):
        return nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
        )

    def train_data(self, client_id):
        return OneBatch(self._train, self._rows[client_id], self.settings.batch_size)

    def test_data(self):
        return self._load(train=False)

    @cached_property
    def _train(self):
        return self._load(train=True)

    @cached_property
    def _rows(self):
        """The honest clients share all the data. An attacker draws from the whole of it."""
        s, labels = self.settings, self._train.tensors[1]
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(s.seed))
        mixed, rest = order.tensor_split([round(self.mixed * len(order))])
        rest = rest[labels[rest].argsort(stable=True)]
        shares = map(torch.cat, zip(*(x.tensor_split(HONEST) for x in (mixed, rest)), strict=True))
        attackers = method_for(s).attackers(np.arange(s.num_clients))
        return [order if client in attackers else next(shares) for client in range(s.num_clients)]

    def _load(self, train):
        data = MNIST(self.settings.data_dir, train, download=True)
        return TensorDataset((data.data[:, None] / 255 - 0.1307) / 0.3081, data.targets)


class Skewed(Iid):
    mixed = 1 / 3
