"""No score is flattered: what belongs together stays on one side of every split."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from federations import quick
from samples import load, table

from fedbloom.errors import DataError, SettingsError
from fedbloom.tasks.workload import Workload

WHO = np.arange(400) // 5  # five rows a patient


def visits(path="t.csv", who=WHO, jitter=0.05, **columns):
    """Each patient has features of their own, and a label by lot."""
    rng = np.random.default_rng(0)
    own, labels = rng.normal(size=(1000, 12)), rng.integers(2, size=1000)
    values = own[who] + jitter * np.random.default_rng(who).normal(size=(len(who), 12))
    return table(path, **columns, **{f"f{i}": v for i, v in enumerate(values.T)}, label=labels[who])


def sides(task):
    """The rows of the test set, and those that each client trains on and holds out."""
    data, parts = task.data, []
    for own, split in zip(data.members, data.splits, strict=True):
        parts += [data.train.rows[own[side]] for side in (split.trained, split.held)]
    return [data.test.rows, *parts]


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "labels", "quantity"])
@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"id": WHO}, {}),
        ({"visit_id": np.arange(400), "patient_nbr": WHO, "ward_id": WHO % 3}, {}),
        ({"Kennung": [f"K{i}" for i in WHO]}, {}),
        ({"Patient ID": WHO}, {"ignore_columns": "patient id"}),
        ({"family": WHO}, {"group_column": "family"}),
        ({"jitter": 0}, {}),
    ],
)
def test_a_patient_or_a_copy_is_in_one_place(columns, settings, partition):
    task = load(visits(**columns), partition=partition, fraction_evaluate=1, **settings)
    parts = sides(task)
    assert sorted(np.concatenate(parts)) == list(range(400))
    assert sum(len(set(WHO[rows])) for rows in parts) == 80
    assert len(parts[0]) == pytest.approx(80, abs=5)
    assert task.data_schema.shape == (12,)
    workload = Workload(task)
    assert [len(workload.held_out(c)) for c in range(5)] == [*map(len, parts[2::2])]
    assert workload.held_out_sizes().tolist() == [*map(len, parts[2::2])]


def test_labels_by_lot_score_as_chance_where_rows_apart_would_score_high():
    who = np.arange(2000) // 5
    path, settings = visits(who=who, id=who), {"rounds": 12, "local_epochs": 5, "num_clients": 1}
    settings |= {"batch_size": 32, "learning_rate": 0.05}
    together = quick(None, dataset=path, **settings).history[-1]["accuracy"]
    apart = quick(None, dataset=path, group_column="none", **settings).history[-1]["accuracy"]
    assert abs(together - 0.5) < 3 * (0.25 / 80) ** 0.5
    assert apart > 0.9


@pytest.mark.parametrize("ignored", ["", "Kennung"])
def test_numbers_that_give_the_label_away_keep_their_rows_together(ignored):
    task = load(visits(Kennung=1001 + 7 * WHO), fraction_evaluate=1, ignore_columns=ignored)
    assert sum(len(set(WHO[rows])) for rows in sides(task)) == 80


def test_a_column_that_is_an_identifier_in_one_file_is_one_in_all():
    Path("set").mkdir()
    who = np.concatenate([WHO, 100 + np.arange(180) // 12])
    for name, own in zip("ab", np.split(who, [400]), strict=True):
        visits(f"set/{name}.csv", own, code=[f"K{i}" for i in own])
    data = load("set").data
    assert max(who[data.test.rows]) >= 100
    assert not set(who[data.test.rows]) & set(who[data.train.rows])


def test_rows_that_are_equal_by_chance_are_not_copies():
    a, b, c = np.random.default_rng(0).integers(2, size=(3, 200))
    data = load(table("t.csv", a=a, b=b, c=c, label=a ^ b)).data
    assert len(data.test) == 40
    assert len(np.unique(data.test.inputs[data.test.rows], axis=0)) == 8


def test_rows_without_an_id_are_not_one_patient():
    data = load(visits(id=["?" if i >= 40 else i for i in WHO])).data
    assert 20 < (data.test.rows >= 200).sum() < 60
    assert not {*WHO[data.test.rows[data.test.rows < 200]]} & {*WHO[data.train.rows]}


@pytest.mark.parametrize("each", [WHO, np.arange(80)])
def test_a_patient_of_two_hospitals_is_held_out_at_both_or_at_neither(each):
    Path("set").mkdir()
    who = np.concatenate([each[each < 60], each[each >= 20][::-1]])
    for name, own in zip("ab", np.split(who, 2), strict=True):
        visits(f"set/{name}.csv", own, MRN=own)
    test, *parts = (set(who[rows]) for rows in sides(load("set", fraction_evaluate=1)))
    trained, held = parts[0] | parts[2], parts[1] | parts[3]
    assert parts[1] & parts[3]
    assert len(test) + len(trained) + len(held) == 80


def test_a_client_that_is_one_person_is_still_tested():
    visits(who=np.arange(400), site=WHO // 20, user_id=WHO // 20)
    assert len(load("t.csv", client_column="site").data.test) == pytest.approx(80, abs=1)


def test_too_few_groups_for_the_clients_are_explained():
    with pytest.raises(SettingsError, match="only 3 groups: those that share subject_id"):
        load(visits(subject_id=WHO % 3), test_fraction=0)


def test_the_training_data_is_no_test_set():
    with pytest.raises(DataError, match="dataset and test-data are the same"):
        load(visits(), test_data="./t.csv")
    with pytest.raises(DataError, match=r"copy\.csv is no test set: all its examples repeat"):
        load("t.csv", test_data=shutil.copy("t.csv", "copy.csv"))


def test_a_test_set_loses_the_patients_that_were_trained_on():
    visits("train.csv", WHO[:300], id=WHO[:300])
    visits("test.csv", WHO[280:], id=WHO[280:])
    task = load("train.csv", test_data="test.csv")
    assert task.data.test.rows.tolist() == list(range(20, 120))
    assert "left out 20 test example(s) that" in task.data_account[-1]
    private = load("train.csv", test_data="test.csv", dp_clip_norm=1, dp_epsilon=1)
    assert len(private.data.test) == 120  # or its size would show who takes part
    assert "the scores are too high" in private.data_account[-1]


def test_a_test_set_may_number_its_rows_anew():
    visits("train.csv", np.arange(100), id=np.arange(100))
    visits("test.csv", np.arange(100, 130), id=np.arange(30))
    assert len(load("train.csv", test_data="test.csv").data.test) == 30
    with pytest.raises(DataError, match="share its 'id'"):
        load("train.csv", test_data="test.csv", group_column="id")


def test_it_is_said_that_there_is_no_test_set(cli):
    table("t.csv", x=[1.5, 2, 3, 4], label="abab")
    assert (
        "there is no test set"
        in cli("run", "--dataset", "t.csv", "--num-clients", 2, "--rounds", 1)[1]
    )


def test_a_number_whose_rows_mostly_have_one_label_keeps_them_together():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(150), 6)
    ill = rng.integers(2, size=150)[patient] ^ (rng.random(900) < 0.05)
    table("t.csv", code=7 * patient + 1000, x=rng.normal(size=900), label=ill)
    assert "Examples that share 'code' stay together." in " ".join(load("t.csv").data.account)
