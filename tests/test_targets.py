"""Numbers and classes as labels: their metrics against scikit-learn's, and `predict`."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from federations import by_messages, quick, same
from samples import hospitals, load, table, workbook, write
from scipy.special import softmax
from sklearn import metrics

from fedbloom import predict, simulate
from fedbloom.errors import DataError
from fedbloom.tasks import ranks

CHOLESTEROL = {"label_column": "Chol", "label_kind": "number"}


def auroc(true, probabilities):
    areas = [metrics.roc_auc_score(true == c, probabilities[:, c]) for c in np.unique(true)]
    return np.mean(areas)


@pytest.mark.parametrize("classes", [2, 3, 10, 100])
@pytest.mark.parametrize("count", [12, 60, 3000])
@pytest.mark.parametrize(
    ("offset", "scale", "levels"), [(0, 1, 0), (0, 0.01, 0), (-4, 0.05, 0), (0, 4, 0), (0, 1, 2)]
)
def test_auroc_from_added_sums_is_scikit_learns(classes, count, offset, scale, levels):
    rng = np.random.default_rng(count + classes)
    true = np.arange(count) % classes
    scores = rng.normal(size=(count, classes)) + 0.7 * np.eye(classes)[true]
    scores = scale * (np.rint(levels * scores) if levels else scores)  # with ties
    scores[:, 1] += offset
    parts = [ranks.sums(scores[i::3], true[i::3]) for i in range(3)]
    expected = auroc(true, softmax(scores, axis=1).round(12))
    # With a handful of examples among 100 classes, one pair in a shared bin weighs 0.008.
    within = 0.002 if 2 * count > classes else 0.008
    assert ranks.auroc(sum(parts)) == pytest.approx(expected, abs=within)
    assert ranks.exact_auroc(scores, true) == pytest.approx(expected, abs=1e-4)


def test_one_class_has_no_auroc():
    assert ranks.auroc(ranks.sums(np.eye(2), np.zeros(2, int))) is None


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("label", [{}, {"label_column": "Pain"}, CHOLESTEROL])
def test_central_and_federated_metrics_are_those_of_the_pooled_predictions(label, masked):
    hospitals()
    settings = {"fraction_evaluate": 1, "secure_aggregation": masked, "min_examples": 1, **label}
    run = quick(None, dataset="hospitals", num_clients=None, **settings)
    found, data = predict(run.folder, "hospitals"), load("hospitals", **settings).data
    held = np.concatenate(
        [own[split.held] for own, split in zip(data.members, data.splits, strict=True)]
    )
    for side, part in (("", data.test), ("client-", data.train.take(held))):
        expected = {}
        if scale := data.schema.label:
            pair = (
                np.rint(part.labels[:, 0] * scale.std + scale.mean),
                np.take(found.labels, part.rows),
            )
            expected["rmse"] = metrics.root_mean_squared_error(*pair)
            expected |= {"mae": metrics.mean_absolute_error(*pair), "r2": metrics.r2_score(*pair)}
        else:
            expected["auroc"] = auroc(part.labels, found.probabilities[part.rows])
        measured = {name: run.history[-1][side + name] for name in expected}
        binned = side and not scale
        assert measured == pytest.approx(expected, abs=0.002 if binned else 1e-4)


def test_a_number_is_learnt_in_its_own_units(cli):
    x = np.random.default_rng(0).normal(size=(3, 400))
    table("t.csv", a=x[0], b=x[1], price=1e6 + 3000 * x[0] - 2000 * x[1] + 100 * x[2])
    options = [
        "--dataset",
        "t.csv",
        "--label-column",
        "price",
        "--model",
        "logistic",
        "--rounds",
        5,
    ]
    status, out, _ = cli("compare", *options, "--seeds", "0,1", "--out", "all")
    assert status == 0
    assert all(column in out for column in ("Final RMSE", "MAE", "R2"))
    assert out.count("Read 400 rows") == 1
    assert "no better" not in out
    for row in csv.DictReader(Path("all/summary.csv").read_text().splitlines()):
        assert float(row["final-rmse"]) == pytest.approx(100, rel=0.3)  # the noise
    table("new.csv", id=["p"], b=[1], a=[2])
    header, row = csv.reader(io.StringIO(cli("predict", "all/scaffold_seed=0", "new.csv")[1]))
    assert (header, row[2]) == (["input", "label", "id"], "p")
    assert float(row[1]) == pytest.approx(1e6 + 6000 - 2000, abs=100)


@pytest.mark.parametrize("label", [{}, CHOLESTEROL])
def test_a_table_resumes_and_goes_by_messages_to_the_same_model(label, monkeypatch):
    hospitals()
    settings = {"dataset": "hospitals", "num_clients": None, "fraction_evaluate": 1, **label}
    whole, half = quick(None, **settings), quick(None, **settings, rounds=1)
    by_messages(monkeypatch)
    assert same(simulate(resume=half.folder, rounds=2).state_dict, whole.state_dict)


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (
            ["well"] * 39 + ["sick"],
            "no better than the commonest answer, 'well', which is right for 97.5%",
        ),
        ([i / 7 for i in range(40)], "no better than the mean"),
    ],
)
def test_it_is_said_that_nothing_was_learnt(cli, labels, said):
    noise = np.random.default_rng(0).normal(size=1000)
    table("t.csv", a=noise, label=labels * 25)
    assert said in cli("run", "--dataset", "t.csv", "--rounds", 3)[1]


@pytest.fixture
def run():
    hospitals()
    return quick(None, dataset="hospitals", num_clients=None).folder


def test_predict_takes_a_raw_export_and_carries_its_ids(run, cli):
    header = ["chol", "ST dep.", "smoker", "pain", "sex", "age", "seen", "patient_id", "extra"]
    rows = [
        ["250", "1,5", "Y", "Severe", "m", "70", "25/02/2024", "007", "x"],
        ["250", "", "", "burning", "F", "NA", "", "=1+1", "x"],
        ["250", "", "", "stabbing", "F", "NA", "", "", "x"],
    ]
    status, out, err = cli("predict", run, write("new.csv", [header, *rows], ";"))
    found = list(csv.DictReader(io.StringIO(out)))
    assert (status, [row["patient_id"] for row in found]) == (0, ["007", "'=1+1", ""])
    assert "'Pain' has an unknown category in 2 row(s)" in err
    shares = np.array([[row["probability-ill"], row["probability-well"]] for row in found], float)
    assert shares.sum(1) == pytest.approx(1)
    assert shares[1].tolist() == shares[2].tolist() != shares[0].tolist()
    clean = [250, 1.5, True, "severe", "M", 70, "2024-02-25", 7, ""]
    alone = predict(run, workbook("new.xlsx", {"S": [header, clean]}))
    assert alone.probabilities[0] == pytest.approx(shares[0], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("CD4+\n2\n", "has no column 'CD4-'"),
        ("CD4+,CD4-\n1,2\n1e39,2\n", r"line 3: column 'CD4\+' holds 1e\+39, which is far beyond"),
        ("CD4+,CD4-\n1,high\n", "line 2: column 'CD4-' holds 'high'"),
        ("CD4+,CD4-\n1,5%\n", "line 2: column 'CD4-' holds '5%'"),
    ],
)
def test_predict_refuses_what_it_would_misread(text, message):
    a, b = np.random.default_rng(0).normal(size=(2, 40))
    folder = quick(None, dataset=table("t.csv", **{"CD4+": a, "CD4-": b}, label=a > b)).folder
    Path("new.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        predict(folder, "new.csv")


@pytest.mark.parametrize("place", [0, 2])
def test_predict_takes_a_file_without_a_header_with_or_without_the_label(place, cli):
    rows = [[f"{i / 7}", "ab"[i % 3 > 0]] for i in range(30)]
    labelled = [[*row[:place], "+-"[i % 2], *row[place:]] for i, row in enumerate(rows)]
    folder = quick(None, dataset=write("t.csv", labelled), label_column=place + 1).folder
    expected = predict(folder, "t.csv").probabilities
    assert len(expected) == 30
    assert np.array_equal(predict(folder, write("new.csv", rows)).probabilities, expected)
    printed = list(csv.DictReader(io.StringIO(cli("predict", folder, "new.csv")[1])))
    assert {row["label"] for row in printed} <= {"+", "-"}
    with pytest.raises(DataError, match="Give it the 3 columns"):
        predict(folder, write("new.csv", [[*row, "1"] for row in labelled]))


def test_predict_asks_where_the_runs_decimal_comma_makes_a_number_unclear():
    rows = [[f"{i}.150", f"0,{i}", "ab"[i % 2]] for i in range(1, 20)]
    folder = quick(None, dataset=write("t.tsv", [["a", "b", "label"], *rows], "\t")).folder
    write("new.tsv", [["a", "b"], ["9.150", "0"]], "\t")
    with pytest.raises(DataError, match="Set decimal"):
        predict(folder, "new.tsv")
    assert len(predict(folder, "new.tsv", decimal=",").labels) == 1


def test_predict_takes_no_category_for_a_total():
    x = np.arange(24) / 7
    path = table("t.csv", quality=["good", "average"] * 12, x=x, label="ab" * 12)
    table("new.csv", quality=["good"] * 22 + ["average"] * 2, x=x)
    assert len(predict(quick(None, dataset=path).folder, "new.csv").labels) == 24
