import struct
import sys
import tomllib
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, Bowls, Q, blobs, distance, quick, same, without_times
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedbloom import Task, simulate
from fedbloom.data import builtin
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, DivergedError, RunFolderError
from fedbloom.models import named
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import DEFAULTS, Settings
from fedbloom.tasks.supervised import Supervised


@pytest.fixture(scope="module")
def fedavg(tmp_path_factory):
    return simulate(out=tmp_path_factory.mktemp("fedavg"), progress=False)


def test_the_default_run_reaches_93_percent(fedavg):
    assert fedavg.history[-1]["accuracy"] >= 0.93


@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_so_does_each_other_algorithm_by_a_way_of_its_own(algorithm, fedavg):
    result = simulate(algorithm=algorithm, progress=False)
    assert result.history[-1]["accuracy"] >= 0.93
    assert distance(result.state_dict, fedavg.state_dict) > 1e-3  # rounding alone gives 1e-6


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_simulation_follows_each_papers_rule(algorithm, masked):
    (a, b), steps = np.array(Q, float).T, np.array([2, 5])
    q, x, c = steps / steps.sum(), 0.0, np.zeros(2)
    for _ in range(3):
        y, gradients = np.full(2, x), np.zeros(2)
        for step in range(5):
            gradient, active = a * (y - b), step < steps
            term = {"fedprox": 0.5 * (y - x), "scaffold": q @ c - c}.get(algorithm, 0)
            y, gradients = y - 0.1 * (gradient + term) * active, gradients + gradient * active
        c = gradients / steps
        x += (q @ steps) * (q @ ((y - x) / steps)) if algorithm == "fednova" else q @ (y - x)
    settings = {"batch_size": 1, "momentum": 0, "learning_rate": 0.1, "proximal_mu": 0.5}
    settings |= {"algorithm": algorithm, "secure_aggregation": masked, "num_clients": 2}
    found = quick(Bowls(Q, steps.tolist()), rounds=3, **settings).state_dict["x"].item()
    assert found == pytest.approx(x, rel=1e-12)


def test_a_run_folder_repeats_its_run(cli):
    options = ["--fraction-train", 0.6, "--stragglers", 0.5, "--feature-noise", 0.1]
    status, out, _ = cli("run", "--rounds", 2, "--model", "lenet", *options, "--out", "a")
    assert status == 0
    assert str(Path("a").absolute()) in out
    assert "round 2/2  loss" in out
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert config.keys() == DEFAULTS.keys()
    assert config["max-grad-norm"] == 5
    header = Path("a/metrics.csv").read_text().splitlines()[0]
    assert header.startswith("round,train-loss,test-loss,accuracy,macro-f1,clients,seconds")
    for plot in ("curves", "partition", "confusion"):
        assert Path(f"a/{plot}.png").read_bytes().startswith(b"\x89PNG")

    cli("run", "a/config.toml", "--out", "b")
    cli("run", "a/config.toml", "--out", "c", "--seed", 1)
    a, b, c = (torch.load(f"{name}/model.pt", weights_only=True) for name in "abc")
    assert same(a, b)
    assert not same(a, c)


def test_a_run_never_overwrites_another():
    first = quick(out="here")
    with pytest.raises(RunFolderError, match="fedbloom resume"):
        quick(out="here", seed=1)
    assert same(torch.load("here/model.pt"), first.state_dict)


def test_what_was_not_measured_is_empty():
    history = quick(rounds=5, evaluate_every=2).history
    assert [row["round"] for row in history if row["accuracy"] is not None] == [2, 4, 5]
    assert [row["test-loss"] for row in quick(Bowls(), num_clients=2).history] == [None, None]


def test_the_callers_random_numbers_neither_matter_nor_change():
    torch.manual_seed(1)
    state, first = torch.get_rng_state(), quick()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(2)
    second = quick()
    assert same(first.state_dict, second.state_dict)
    assert without_times(first.history) == without_times(second.history)


def test_any_map_style_dataset_trains_like_tensors():
    class Plain(Dataset):
        def __init__(self, source):
            self.source = source

        def __len__(self):
            return len(self.source)

        def __getitem__(self, index):
            inputs, label = self.source[index]
            return inputs.numpy(), int(label)

    class Slow(Blobs):
        def train_data(self, client_id):
            return Plain(super().train_data(client_id))

    assert same(quick(Slow).state_dict, quick().state_dict)


def test_a_model_that_calls_view_trains():
    class Viewer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 2 * 2, 2)

        def forward(self, x):
            return self.head(self.conv(x).view(len(x), -1))

    class Images(Task):
        def model(self):
            return Viewer()

        def train_data(self, client_id):
            return TensorDataset(torch.rand(8, 3, 4, 4), torch.arange(8) % 2)

    assert [row["clients"] for row in quick(Images).history] == [4, 4]


def test_one_clients_scratch_buffers_do_not_reach_the_next():
    seen = []

    class Counting(nn.Linear):
        def forward(self, x):
            seen.append(self.calls.item())
            self.calls += 1
            return super().forward(x)

    class Scratch(Task):
        def model(self):
            model = Counting(4, 3)
            model.register_buffer("calls", torch.tensor(0), persistent=False)
            return model

        def train_data(self, client_id):
            return blobs(8, client_id)

    quick(Scratch)
    assert set(seen) == {0}


def test_a_breakpoint_stops_in_the_training_loop(monkeypatch):
    callers = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: callers.extend(f.name for f in traceback.extract_stack())
    )

    class Stops(Blobs):
        def loss(self, output, target):
            breakpoint()
            return super().loss(output, target)

    quick(Stops)
    assert "train" in callers


def test_stragglers_take_fewer_steps():
    def steps(**settings):
        state = quick(num_clients=1, rounds=1, local_epochs=10, **settings).state_dict
        return state["1.num_batches_tracked"].item()

    assert 1 <= steps(stragglers=1) < steps() == 10 * 3


def test_feature_noise_rises_with_the_client():
    noisy, clean = (Supervised.load(Settings.parse({"feature-noise": s})) for s in (0.5, 0))
    for client in (0, 4):
        rows = torch.arange(len(clean.train_data(client)))
        noise = noisy.train_data(client).fetch(rows)[0] - clean.train_data(client).fetch(rows)[0]
        assert noise.std().item() == pytest.approx(0.5 * (client + 1) / 5, rel=0.05)


@pytest.mark.parametrize("clip", [0, 5])
def test_a_diverging_run_stops_with_advice(clip):
    with pytest.raises(DivergedError, match="smaller learning-rate"):
        simulate(learning_rate=1e4, max_grad_norm=clip, local_epochs=1, progress=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"server_learning_rate": 20},
        {"server_learning_rate": 20, "rounds": 1},
        {"server_learning_rate": 20, "evaluate_every": 0, "seed": 1},
    ],
)
def test_so_does_one_that_blows_up_but_stays_finite(settings):
    with pytest.raises(DivergedError, match="smaller learning-rate"):
        simulate(**settings, out="r", progress=False)
    assert (RunFolder(Path("r")).summary()["status"], Path("r/model.pt").exists()) == (
        "diverged",
        False,
    )


def test_and_one_with_a_loss_of_its_own():
    # x - 3 is multiplied by 1 - 1.5 * 2 = -2 each round, so the loss grows fourfold.
    with pytest.raises(DivergedError, match="its loss rose"):
        quick(Bowls(), num_clients=2, learning_rate=1, server_learning_rate=1.5, rounds=5)


def test_and_one_whose_test_loss_alone_shows_it():
    class Tested(Bowls):
        def test_data(self):
            return self.train_data(0)

    with pytest.raises(DivergedError, match=r"test-loss ends at 1\.8e\+05"):  # x is 600
        quick(Tested(), num_clients=2, server_learning_rate=1e4, rounds=1)


def test_an_outlier_in_the_test_set_is_no_divergence():
    class Outlier(Blobs):
        def test_data(self):
            inputs, labels = super().test_data().tensors
            inputs[0] = 1e6 * torch.eye(4)[(labels[0] + 1) % 3]
            return TensorDataset(inputs, labels)

    assert quick(Outlier, rounds=10).history[-1]["test-loss"] > 1000


@pytest.mark.parametrize("name", ["logistic", "mlp", "lenet", "resnet18"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 17, 45)])
def test_models_fit_the_data(name, shape):
    model = named.build(Settings(model=name), Schema(classes=tuple("abcdefg"), shape=shape))
    assert model(torch.zeros(2, *shape)).shape == (2, 7)


def test_lenet_has_the_published_size():
    model = named.build(
        Settings(model="lenet"), Schema(classes=tuple("0123456789"), shape=(1, 28, 28))
    )
    expected = 6 * 26 + 16 * (6 * 25 + 1) + 120 * 257 + 84 * 121 + 10 * 85
    assert sum(p.numel() for p in model.parameters()) == expected


def test_mnist_is_read_from_torchvisions_layout(tmp_path):
    raw = tmp_path / "MNIST/raw"
    raw.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
    for split in ("train", "t10k"):
        header = struct.pack(">4i", 2051, 20, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        labels = struct.pack(">2i", 2049, 20) + bytes(i % 10 for i in range(20))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    data = builtin.load("mnist", tmp_path)
    np.testing.assert_allclose(
        data.schema.prepare(data.train.inputs)[:, 0], pixels / 255, atol=1e-7
    )
    assert quick(None, dataset="mnist", data_dir=tmp_path).history[-1]["clients"] == 4


def test_a_failed_download_says_where_to_put_the_files(tmp_path, monkeypatch):
    from torchvision.datasets import CIFAR10

    monkeypatch.setattr(CIFAR10, "url", (tmp_path / "absent.tar.gz").as_uri())
    with pytest.raises(DataError, match=str(tmp_path / "cifar-10-batches-py")):
        simulate(dataset="cifar10", data_dir=tmp_path)
