"""The two fast paths give what PyTorch's own layers and autograd give."""

import copy

import numpy as np
import pytest
import torch
from federations import Blobs, blobs, distance, quick
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom.data.examples import Schema
from fedbloom.kernels import dense, lenet
from fedbloom.models import named
from fedbloom.settings import Settings
from fedbloom.tasks.synthetic import Synthetic


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (1, 8, 8), (2, 17, 23), (3, 5, 40)])
@pytest.mark.parametrize("batch", [1, 7])
def test_fused_lenet_trains_like_its_plain_layers(shape, batch):
    torch.manual_seed(0)
    plain = named.build(Settings(model="lenet"), Schema(classes=tuple("abc"), shape=shape)).double()
    fused = copy.deepcopy(plain)
    assert lenet.fuse(fused)
    images, labels = torch.rand(batch, *shape).double(), torch.arange(batch) % 3
    images[..., : shape[2] // 2] = 0  # a plain background makes ties in the pooling
    for model in (plain, fused):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    assert distance(plain.state_dict(), fused.state_dict()) < 1e-12


@pytest.mark.parametrize("model", ["logistic", "mlp"])
@pytest.mark.parametrize(
    "settings",
    [{"max_grad_norm": 0}, {"max_grad_norm": 0.3, "stragglers": 0.5}],
)
def test_the_dense_path_gives_the_same_model(model, settings, monkeypatch):
    settings = settings | {"model": model, "momentum": 0, "learning_rate": 0.1}
    # In float64, where rounding cannot tip a ReLU and so hide or fake a difference.
    build, prepare = named.build, Schema.prepare
    monkeypatch.setattr(named, "build", lambda *args: build(*args).double())
    monkeypatch.setattr(Schema, "prepare", lambda *args: prepare(*args).double())
    calls, train = [], dense.Steps.step
    monkeypatch.setattr(dense.Steps, "step", lambda *args: calls.append(1) or train(*args))
    fast = quick(None, **settings)
    monkeypatch.setattr(dense.Steps, "fitting", lambda *_: False)
    usual = quick(None, **settings)
    assert len(calls) >= 2 * 4
    assert distance(fast.state_dict, usual.state_dict) < 1e-12
    assert fast.history[-1]["train-loss"] == pytest.approx(usual.history[-1]["train-loss"])


@pytest.mark.parametrize(
    "settings",
    [{"momentum": 0.9}, {"algorithm": "fedprox"}, {"freeze": True}, {"weight_decay": 0.1}],
)
def test_the_dense_path_is_left_alone_where_it_would_be_wrong(settings, monkeypatch):
    monkeypatch.setattr(dense.Steps, "step", None)
    assert quick(None, **{"momentum": 0, "rounds": 1} | settings).history[0]["clients"] == 4


def test_synthetic_data_follows_its_recipe_and_is_made_on_demand():
    task = Synthetic(
        Settings.parse({"dataset": "synthetic", "num-clients": 100_000, "synthetic-beta": 4})
    )
    sizes = task.survey_data().sizes
    assert np.median(sizes) == pytest.approx(0.9 * (50 + np.exp(4)), rel=0.03)
    client = int(np.flatnonzero(sizes > 5000)[0])
    inputs, _ = task.train_data(client).fetch(torch.arange(5000))
    np.testing.assert_allclose(inputs.var(0), np.arange(1, 61) ** -1.2, rtol=0.1)
    assert torch.equal(task.train_data(client)[7][0], inputs[7])
    centres = [task.train_data(client)[0][0].mean() for client in range(600)]
    assert np.var(centres) == pytest.approx(4, rel=0.25)


class Dense(Blobs):
    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).double()

    def train_data(self, client_id):
        inputs, labels = blobs(40, client_id).tensors
        labels[0] = -100  # which cross-entropy ignores
        return TensorDataset(inputs.double(), labels)

    def test_data(self):
        return None


def test_a_users_own_layers_take_the_dense_path_for_the_batches_that_suit_it(monkeypatch):
    calls, step = [], dense.Steps.step
    monkeypatch.setattr(dense.Steps, "step", lambda *args: calls.append(1) or step(*args))
    fast = quick(Dense, momentum=0)
    assert len(calls) == 2 * 4 * 4  # rounds, clients, and four of the five batches
    monkeypatch.setattr(dense.Steps, "fitting", lambda *_: None)
    assert distance(fast.state_dict, quick(Dense, momentum=0).state_dict) < 1e-12


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model[0].register_forward_hook(lambda *_: None),
        lambda model: model[0].weight.register_hook(lambda grad: grad),
        lambda model: setattr(model[1], "ceil_mode", True),
        lambda model: setattr(model[3], "stride", (2, 2)),
        lambda model: setattr(model[3], "padding_mode", "reflect"),
        lambda model: setattr(model[6], "start_dim", 2),
        lambda model: model.__setitem__(2, nn.Tanh()),
    ],
)
def test_layers_that_compute_something_else_are_not_fused(spoil):
    model = named.build(Settings(model="lenet"), Schema(classes=("a", "b"), shape=(1, 28, 28)))
    spoil(model)
    assert not lenet.fuse(model)
