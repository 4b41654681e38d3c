"""Tasks as people write them."""

import math
from pathlib import Path

import pytest
import torch
from federations import Blobs, blobs, distance, quick, same
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedbloom.errors import DataError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.settings import Settings


def test_a_buffer_that_the_model_replaces_reaches_the_server():
    class Counting(nn.Linear):
        def forward(self, x):
            self.seen = self.seen + len(x) * self.training
            return super().forward(x)

    class Counted(Blobs):
        def model(self):
            model = Counting(4, 3)
            model.register_buffer("seen", torch.tensor(0))
            return model

    assert quick(Counted, num_clients=1, algorithm="scaffold").state_dict["seen"] == 2 * 20


def test_a_list_is_a_dataset():
    class Listed(Blobs):
        def train_data(self, client_id):
            return list(zip(*super().train_data(client_id).tensors, strict=True))

    assert same(quick(Listed).state_dict, quick().state_dict)


def test_lazy_layers_and_labels_that_a_dataset_renumbers():
    class FromOne(Dataset):
        def __init__(self, client):
            self.x, self.targets = blobs(20, client).tensors
            self.targets += 1

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.x[index], self.targets[index] - 1

    class Lazy(Blobs):
        def model(self):
            return nn.LazyLinear(3)

        def train_data(self, client_id):
            return FromOne(client_id)

    assert quick(Lazy).state_dict["weight"].shape == (3, 4)


def test_a_metric_may_be_undefined_or_be_the_tasks_own_accuracy():
    class Measured(Blobs):
        def metrics(self, output, target):
            assert len(target) <= 4 * self.settings.batch_size
            return {"precision": math.nan, "accuracy": 0.25}

    row = quick(Measured).history[-1]
    assert math.isnan(row["precision"])
    assert row["accuracy"] == 0.25


def test_test_data_that_does_not_fit_is_found_before_training():
    class Doubled(Blobs):
        def test_data(self):
            inputs, labels = super().test_data().tensors
            return TensorDataset(inputs.double(), labels)

    with pytest.raises(SettingsError, match="Evaluation fails on the test data"):
        quick(Doubled)
    assert not Path("runs").exists()


@pytest.mark.parametrize("seeded", [False, True])
def test_a_split_that_each_call_draws_anew_is_refused(seeded):
    class Splits(Blobs):
        def parts(self):
            generator = torch.Generator().manual_seed(0) if seeded else torch.default_generator
            return torch.utils.data.random_split(blobs(100, 0), [0.2] * 5, generator)

        def train_data(self, client_id):
            return self.parts()[client_id]

        def test_data(self):
            return self.parts()[4]

    if seeded:
        assert quick(Splits, num_clients=5, rounds=1).history  # to test on a client is a choice
    else:
        with pytest.raises(DataError, match="examples of the test set"):
            quick(Splits)


def test_a_tasks_patient_is_held_out_whole():
    class Visits(Blobs):
        def patients(self, client_id):
            return [f"P{i % 7}" for i in range(20 + 7 * client_id)]

    settings = {"task": Visits, "num-clients": 3, "fraction-evaluate": 1, "validation": 0.2}
    workload = Experiment.tried(Settings.parse(settings)).workload
    for client in range(3):
        parts = [workload.train_data(client), *(workload.held_out(client, v) for v in (0, 1))]
        assert sorted(p for part in parts for p in {i % 7 for i in part.indices}) == [*range(7)]
        assert workload.train_sizes()[client] == len(parts[0])


class WeighsItsLoss(Blobs):
    def __init__(self):
        self.log_variance = nn.Parameter(torch.zeros(()))

    def loss(self, output, target):
        loss = nn.functional.cross_entropy(output, target)
        return loss / self.log_variance.exp() + self.log_variance


class InAPlainList(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = [nn.Linear(4, 4)], nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.hidden[0](inputs).relu())


@pytest.mark.parametrize(
    "task", [WeighsItsLoss, type("T", (Blobs,), {"model": lambda _: InAPlainList()})]
)
def test_a_parameter_that_would_never_be_trained_is_refused(task):
    with pytest.raises(SettingsError, match=r"not in model.parameters\(\), so it would never"):
        quick(task)


def test_unless_it_is_frozen():
    (task := WeighsItsLoss()).log_variance.requires_grad_(False)
    assert distance(quick(task).state_dict, quick().state_dict) < 1e-6
