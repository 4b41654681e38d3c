"""Choices go by validation examples, which are neither trained nor reported on."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Blobs, Bowls, bowl, quick, same
from hypothesis import given
from hypothesis import strategies as st
from kits import deploy, sent
from samples import hospitals, load, table
from torch.utils.data import TensorDataset

from fedbloom import compare, simulate
from fedbloom.data import splits
from fedbloom.data.examples import Split
from fedbloom.data.groups import in_order
from fedbloom.errors import DataError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import Settings


class Overshoots(Bowls):
    """It trains towards 10. Its validation example is least at 5, and its test set at 10."""

    def train_data(self, client_id):
        return TensorDataset(torch.zeros(2, 1), torch.tensor([[1.0, 10], [1, 5]]))

    def holdout_split(self, client_id):
        return Split(np.arange(1), np.arange(0), np.arange(1, 2))

    def test_data(self):
        return bowl(1, 10, 1)


def test_patience_keeps_the_model_that_validates_best():
    # x_r = 10 (1 - 0.8^r) is 2, 3.6, 4.88, 5.9, 6.7: nearest to 5 in round 3.
    result = quick(Overshoots, num_clients=1, learning_rate=0.2, rounds=20, patience=2)
    assert len(result.history) == 5
    assert torch.load(result.folder / "best.pt")["x"].item() == pytest.approx(4.88)
    assert result.history[2]["validation-loss"] == pytest.approx(0.12**2 / 2)
    again = simulate(task=Overshoots, resume=result.folder, progress=False)
    assert same(again.state_dict, result.state_dict)


def test_changing_the_test_labels_changes_no_choice():
    x = np.random.default_rng(0).normal(size=(2, 300)).round(3)
    ill = x[0] + x[1] > 0
    table("train.csv", a=x[0, :200], b=x[1, :200], label=ill[:200].astype(int))
    found = []
    for name, labels in (("right", ill[200:]), ("wrong", ~ill[200:])):
        table(f"{name}.csv", a=x[0, 200:], b=x[1, 200:], label=labels.astype(int))
        data = {"dataset": "train.csv", "test_data": f"{name}.csv", "model": "logistic"}
        shared = {"rounds": 8, "local_epochs": 1, "patience": 2, "progress": False, "out": name}
        grid = {"learning_rate": [1e-5, 50]}  # the second is sure of its answers
        found.append(compare(algorithms=["fedavg"], seeds=[1], grid=grid, **data, **shared))
    right, wrong = found
    assert right.table[0]["best-accuracy"] == pytest.approx(1 - wrong.table[0]["best-accuracy"])
    assert right.table[0]["best-accuracy"] > 0.9
    assert right.tuning == wrong.tuning
    for row in right.tuning:
        for file in ("best.pt", "model.pt"):
            assert same(*(torch.load(each.folder / row["folder"] / file) for each in found))


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.booleans(), st.floats(0, 0.7))
def test_validation_comes_out_of_training_and_splits_no_group(groups, scored, share):
    groups, base = in_order(np.array(groups)), Settings.parse({"fraction-evaluate": int(scored)})
    without = splits.at_client(groups, 3, base)
    split = splits.at_client(groups, 3, base.replace(validation=share))
    assert split.held.tolist() == without.held.tolist()
    assert sorted([*split.trained, *split.validation]) == sorted(without.trained)
    assert len(split.trained)
    assert sum(len(set(groups[part])) for part in split) == len(set(groups))
    singles = splits.at_client(
        np.arange(len(groups)), 3, settings := base.replace(validation=share)
    )
    assert [*map(len, singles[1:])] == [*splits.held_out_sizes(len(groups), settings)]


def test_nothing_is_fitted_to_validation_examples():
    values = np.random.default_rng(0).normal(size=100).round(3)
    task = load(table("t.csv", x=values, label=np.arange(100) % 2), patience=1, partition="iid")
    parts = zip(task.data.members, task.data.splits, strict=True)
    rows = np.concatenate([task.data.train.rows[own[split.trained]] for own, split in parts])
    assert len(rows) == 5 * 12  # of 16 at each client
    assert task.data_schema.mean[0] == pytest.approx(values[rows].mean(), abs=1e-6)


def test_under_privacy_the_test_set_gives_the_validation_examples():
    private = {"dp-clip-norm": 1, "dp-noise-multiplier": 1, "patience": 1, "model": "logistic"}
    parts = []
    for seed in (0, 1):
        workload = Experiment.tried(Settings.parse(private | {"seed": seed})).workload
        parts.append([part.indices for part in workload.at_server])
        assert workload.train_sizes().sum() == 1437
    assert parts[0] == parts[1]
    assert sorted(parts[0][0] + parts[0][1]) == [*range(360)]
    (row,) = simulate(rounds=1, progress=False, **private).history
    assert row["validation-accuracy"] * 72 == pytest.approx(round(row["validation-accuracy"] * 72))


def test_a_stored_run_keeps_its_split():
    shutil.copytree(Path(__file__).parent / "fixtures/format-1-models/wrapped", "old")
    result = simulate(resume="old", rounds=2, validation="auto", progress=False)
    assert "validation-loss" not in result.history[-1]
    assert "best.pt is chosen by the scores that are reported" in Path("old/run.log").read_text()
    with pytest.raises(SettingsError, match=r"validation was 0\.0"):
        simulate(resume="old", validation=0.2)


def test_patience_is_refused_where_no_client_can_validate():
    with pytest.raises(SettingsError, match="too few clients can spare any"):
        quick(Bowls, num_clients=2, patience=1)
    with pytest.raises(SettingsError, match="nothing to train on"):
        quick(Blobs, fraction_evaluate=1, holdout=0.5, validation=0.5)


@pytest.mark.parametrize("masked", [False, True])
def test_sites_validate_like_their_simulation(init, masked):
    options = ["--patience", 2, "--evaluate-every", 1, *["--no-secure-aggregation"] * (not masked)]
    init(*options, sites=hospitals())
    deploy()
    like = {"rounds": 3, "fraction_evaluate": 1, "test_fraction": 0, "patience": 2}
    expected = simulate(dataset="hospitals", progress=False, **like)
    (folder,) = map(RunFolder, Path("kit/server").glob("*-fedavg"))
    found = [row["validation-loss"] for row in folder.history()]
    assert found == pytest.approx([row["validation-loss"] for row in expected.history], abs=1e-5)
    assert {line["masked"] for line in sent("north") if line["kind"] == "validate"} == {masked}
    assert (folder.path / "per-client.csv").exists() != masked


def test_a_servers_patience_does_not_open_a_sites_examples(init):
    init(sites=hospitals())
    with pytest.raises(DataError, match=r"validation is 0\.2 where the plan has 0"):
        deploy(patience=2)


def test_a_server_cannot_do_without_the_plans_validation(init):
    """The sums of the two runs would differ by those of the validation examples."""
    init("--patience", 2, sites=hospitals())
    with pytest.raises(DataError, match=r"validation is 0\.0 where the plan has 0\.2"):
        deploy(validation=0)


def test_a_released_kit_holds_nothing_out_for_its_patience(init):
    init("--patience", 2)
    for path in Path("kit").glob("*/config.toml"):
        path.write_text(re.sub(r"validation = .*\n", "", path.read_text()))
    deploy()
    assert "validate" not in {line["kind"] for line in sent("north")}
