import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Blobs, blobs, quick
from samples import KINDS, image_folder, picture, table_rows, write
from sklearn.metrics import f1_score, precision_recall_fscore_support
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task, predict, simulation


class Skewed(Blobs):
    """Clients lack classes, and a fourth class never occurs: a mean of F1 scores would be off."""

    def model(self):
        return nn.Linear(4, 4)

    def train_data(self, client_id):
        inputs, labels = blobs(60 + 40 * client_id, client_id).tensors
        keep = labels != client_id % 3
        return TensorDataset(inputs[keep], labels[keep])


def test_central_and_federated_metrics_are_scikit_learns_on_the_pooled_predictions():
    settings = {"task": Skewed, "num_clients": 4, "fraction_evaluate": 1, "holdout": 0.3}
    result = quick(**settings)
    with simulation.opened(settings | {"out": "again"}) as (_, experiment):
        loaded = experiment.workload
        held = [loaded.held_out(c).dataset[loaded.held_out(c).indices] for c in range(4)]
        assert not set(loaded.held_out(0).indices) & set(loaded.train_data(0).indices)
    model, row = Skewed().model(), result.history[-1]
    model.load_state_dict(result.state_dict)

    pooled = [torch.cat(part) for part in zip(*held, strict=True)]
    for prefix, (inputs, labels) in (("client-", pooled), ("", Skewed().test_data().tensors)):
        guesses = model(inputs).argmax(1)
        assert row[f"{prefix}macro-f1"] == pytest.approx(f1_score(labels, guesses, average="macro"))
        loss = nn.functional.cross_entropy(model(inputs), labels).item()
        assert row[f"{prefix or 'test-'}loss"] == pytest.approx(loss, rel=1e-5)
    accuracies = [(model(x).argmax(1) == y).double().mean().item() for x, y in held]
    assert row["worst-client-accuracy"] == pytest.approx(min(accuracies))
    assert row["median-client-accuracy"] == pytest.approx(np.median(accuracies))
    table = np.loadtxt(result.folder / "per-class.csv", delimiter=",", skiprows=1)
    expected = precision_recall_fscore_support(labels, guesses, labels=range(4), zero_division=0)
    np.testing.assert_allclose(table[:, 1:].T, expected)


class Line(Task):
    """y = 2 x + 1, with its own loss, metric and optimizer."""

    def model(self):
        return nn.Linear(1, 1)

    def train_data(self, client_id):
        x = torch.randn(40, 1)
        return TensorDataset(x, 2 * x + 1)

    def test_data(self):
        return self.train_data(-1)

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target)

    def metrics(self, output, target):
        return {"mae": (output - target).abs().mean()}

    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, 10 * self.settings.learning_rate)


def test_a_regression_task_with_its_own_metric_and_optimizer():
    settings = {"rounds": 30, "learning_rate_decay": 0.9, "fraction_evaluate": 0.5}
    result = quick(Line, algorithm="scaffold", local_epochs=2, **settings)
    assert [v.item() for v in result.state_dict.values()] == pytest.approx([2, 1], abs=0.05)
    row = result.history[-1]
    assert max(row["mae"], row["client-mae"], row["worst-client-loss"]) < 0.05
    assert row["accuracy"] is None


def test_tensorboard_gets_each_round():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = quick(tensorboard=True)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload().Scalars("accuracy")
    assert [e.value for e in events] == pytest.approx([r["accuracy"] for r in result.history])


def test_labels_stay_text_from_training_to_prediction(cli):
    names = {"bird": "=1+1", "cat": r"$\nonsense$", "dog": "_狗"}
    write("t.csv", [["length", "mass", "label"], *([a, b, names[c]] for a, b, c in table_rows(90))])
    status, out, _ = cli(
        "run", "--dataset", "t.csv", "--rounds", 5, "--partition", "iid", "--out", "r"
    )
    assert status == 0
    assert "The font lacks '狗'" in out
    with Path("r/per-class.csv").open(encoding="utf-8-sig") as file:
        assert [row["class"] for row in csv.DictReader(file)] == [r"$\nonsense$", "'=1+1", "_狗"]

    write("new.csv", [["Mass", "Length"], ["5000", "0"], ["4000", "3"], ["5000", "6"]])
    assert predict("r", "new.csv").labels == list(names.values())
    assert "new.csv, line 2\",'=1+1," in cli("predict", "r", "new.csv")[1]


def test_images_are_predicted_as_they_were_trained():
    image_folder("set", each=20)
    run = quick(None, dataset="set", model="logistic", partition="iid", rounds=10).folder
    rows = image_folder("new", each=2, seed=500)
    write("new/list.csv", [["file"], *([name] for name, _ in rows)])
    assert predict(run, "new/list.csv").labels == [label for _, label in rows]
    assert predict(run, "new").labels == sorted(KINDS * 2)
    picture(2, 0, (50, 30)).save("one.jpg")
    assert predict(run, "one.jpg").labels == ["dog"]
