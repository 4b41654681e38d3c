"""What a table's columns are taken for, and which inputs they make."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from federations import distance, quick
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import contents, hospitals, load, patients, table, write

from fedbloom import predict, simulate
from fedbloom.data import dates, scaling
from fedbloom.errors import DataError, RunFolderError, SettingsError

PRIVATE = {"dp_clip_norm": 1, "dp_noise_multiplier": 1}


def read(values, name="x", **settings):
    """One column beside noise, unscaled, and with all rows for training."""
    noise = np.random.default_rng(0).normal(size=len(values))
    path = table("t.csv", noise=noise, **{name: values}, label=[i % 2 for i in range(len(values))])
    usual = {"num_clients": 1, "test_fraction": 0, "feature_scaling": "none"}
    task = load(path, **usual | settings)
    return task.data_schema, task.data.train.inputs[:, 1:]


@pytest.mark.parametrize("gap", ["", "?", "NA", "n/a", "NaN", "inf", "-Infinity", "#DIV/0!", "-"])
def test_a_gap_is_the_mean_with_a_flag_and_costs_no_row(gap):
    _, inputs = read(["1", gap, "3", "3", "1"], feature_scaling="standard")
    assert inputs.tolist() == [[-1, 0], [0, 1], [1, 0], [1, 0], [-1, 0]]


def test_categories_get_an_input_each_whatever_their_case():
    schema, inputs = read(["Red", "red ", "blue", "?", "BLUE", "green"])
    assert schema.form("x").categories == ("blue", "red")  # one row teaches nothing of green
    assert inputs.tolist() == [[0, 1, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["yes", "No", "Y", "FALSE"], "yes/no"),
        (["F"] * 4, "category"),
        (["AA", "Aa", "aa"] * 2, "category"),
        (["0", "1", "2", "3+"] * 10, "category"),
        (["1st", "2nd", "3rd", "3rd"] * 2, "category"),
        (["<30", ">30", "NO"] * 2, "category"),
        (["+", "-"] * 2, "category"),
        (["12%", "0.5%", "7%", "9 %"], "number"),
        (["13AUG2021", "01SEP2021:10:30:00"], "date"),
        (["Mar-2019", "2019-04"], "date"),
        (["10:39:00", "9:05"], "date"),
        (["2005-06", "2012-13"] * 2, "category"),
        (["5 Jan 2024", "2024-03-01", "25/12/2023", "?"], "date"),
    ],
)
def test_a_columns_kind(values, kind):
    form = read(values)[0].form("x")
    assert form.kind == kind
    assert len(form.categories) == (kind == "category") * len(set(values))


@pytest.mark.parametrize(
    ("usual", "slip"),
    [
        ("{}.5", "1..5"),
        ("{}", "1O"),
        ("{}", "high"),
        ("{}.5", "<0.5"),
        ("{} kg", "150 lb"),
        ("{}%", "0.5"),
        ("2024-01-{:02}", "2024-02-30"),
        ("{}/01/2024", "1/31/2024"),
    ],
)
@pytest.mark.parametrize("count", [7, 28])
def test_a_slip_is_an_error_with_its_line(usual, slip, count):
    values = [usual.format(28 - i) for i in range(count)]
    with pytest.raises(DataError, match=f"line 4: column 'x' holds '{slip}'"):
        read([*values[:2], slip, *values[2:]])


def test_a_column_of_measurements_is_never_taken_for_text():
    values = [f"{i}.25" if i % 3 == 0 else "<0.1" for i in range(90)]
    with pytest.raises(DataError, match=r"line 3: column 'x' holds '<0\.1'"):
        read(values)


FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%d-%b-%y", "%B %d, %Y"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.datetimes(datetime.datetime(1930, 1, 1), datetime.datetime(2029, 12, 31)),
    st.sampled_from(FORMATS),
    st.sampled_from([" %H:%M:%S", "T%H:%M:%S.%fZ", " %I:%M:%S %p"]),
)
def test_dates_are_years_from_2020(moment, day, time):
    moments = [moment, datetime.datetime(2001, 2, 28)]  # which shows where the day stands
    found = dates.parse(pa.array([each.strftime(day + time) for each in moments]))
    seconds = (moment.replace(microsecond=0) - datetime.datetime(2020, 1, 1)).total_seconds()
    assert found.years[0] * 365.25 * 86400 == pytest.approx(seconds, abs=0.01)


def test_a_declared_order_of_day_and_month_holds():
    _, inputs = read(["01.02.2020", "01.03.2020"], column_kinds={"x": "month-first"})
    assert 365.25 * inputs.ravel() == pytest.approx([1, 2])
    with pytest.raises(DataError, match="line 3: column 'x' holds '05/13/2020', not a date"):
        read(["01/02/2020", "05/13/2020"], column_kinds={"x": "day-first"})


def test_further_spellings_of_a_gap_can_be_given():
    _, inputs = read(["1", "UNK", "-999.0", "3"], missing_values="unk, -999")
    assert inputs.tolist() == [[1, 0], [0, 1], [0, 1], [3, 0]]


def test_listed_categories_must_occur():
    with pytest.raises(DataError, match="nothing that column-kinds lists"):
        read(["male", "female"], column_kinds="x = ['M', 'F']")


def test_files_that_may_spell_things_differently_are_remarked_on():
    Path("set").mkdir()
    table("set/a.csv", sex=["M", "F"] * 20, label=["pos", "neg"] * 20)
    table("set/b.csv", sex=["male", "female"] * 20, label=["positive", "negative"] * 20)
    said = " ".join(load("set").data_account)
    assert "no part has all the classes" in said
    assert "a.csv and b.csv share no category of 'sex'" in said


def test_yes_and_no_do_not_go_with_1_and_2():
    Path("set").mkdir()
    table("set/a.csv", smoker=["yes", "no"] * 4, label="ab" * 4)
    table("set/b.csv", smoker="12" * 4, label="ab" * 4)
    with pytest.raises(DataError, match=r"b\.csv: column 'smoker' is of the kind number"):
        load("set")
    folder = quick(None, dataset="set/a.csv").folder
    with pytest.raises(DataError, match="line 3: column 'smoker' holds '2', not yes or no"):
        predict(folder, "set/b.csv")


def test_weights_are_not_used_on_another_unit():
    table("kg.csv", mass=[f"{i}.5 kg" for i in range(20)], label="ab" * 10)
    table("lb.csv", mass=[f"{i}.5 lb" for i in range(20)], label="ab" * 10)
    with pytest.raises(DataError, match="number in lb, and elsewhere of the kind number in kg"):
        load("lb.csv", weights=quick(None, dataset="kg.csv").folder / "model.pt")


def test_a_label_that_was_named_by_its_place_is_found_by_its_name_in_the_test_set():
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    table("train.csv", a=a[:50], b=b[:50], price=100 + a[:50])
    table("test.csv", price=100 + a[50:], a=a[50:], b=b[50:])
    data = load("train.csv", test_data="test.csv", label_column="last").data
    labels = data.test.labels[:, 0] * data.schema.label.std + data.schema.label.mean
    assert labels == pytest.approx(100 + a[50:])


def test_an_unclear_order_of_day_and_month_is_asked_for():
    values = ["01/02/2020", "01/03/2020"]
    with pytest.raises(DataError, match="line 2: column 'x' holds '01/02/2020', whose day may"):
        read(values)
    for order, days in (("day-first", [31, 60]), ("month-first", [1, 2])):
        _, inputs = read(values, column_kinds={"x": order})
        assert 365.25 * inputs.ravel() == pytest.approx(days)


SHUFFLED = np.random.default_rng(0).permutation(60)


@pytest.mark.parametrize(
    ("name", "values", "why"),
    [
        *(
            (name, SHUFFLED * 7919 % 100_003, "identifier")
            for name in (
                "patient_id",
                "PassengerId",
                "No.",
                "Sample ID",
                "MRN",
                "PatNr",
                "患者ID",
                "pidnum",
            )
        ),
        ("Kennung", np.arange(60) ** 2, "numbers the rows"),
        ("Kennung", SHUFFLED + 1000, "numbers the rows"),
        ("Kennung", [f"A-{i // 3}9" for i in range(90)], "too many different values"),
        ("Kennung", [f"a-{i // 12}" for i in range(360)], "identifier"),
        ("user", ["ann", "bo", "cy", "di"] * 20, "identifier"),
        ("patientunitstayid", SHUFFLED % 20, "identifier"),
        ("set", ["train", "test"] * 9, "names a split, which only test-data can give"),
        ("subject", SHUFFLED % 6, "identifier"),
        (
            "ticket",
            [f"PC {i}" if i % 4 == 0 else 3000 + 17 * i for i in SHUFFLED],
            "too many different values",
        ),
        ("remark", [f"came back after {i} days of rest" for i in range(60)], "free text"),
        ("x", [""] * 60, "empty"),
    ],
)
def test_what_is_no_feature_is_left_out_and_named(name, values, why):
    assert read(values, name)[0].features == ("noise",)
    assert f"Left out: {name} ({why})." in load("t.csv", num_clients=2).data_account[3]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("row", np.arange(60) % 20),
        ("NO", SHUFFLED / 7),
        ("education-num", SHUFFLED % 16),
        ("No. of children", SHUFFLED % 4),
        ("body mass index", SHUFFLED % 20),
        ("PT", 10 + SHUFFLED % 6),
        ("lipid", SHUFFLED % 50),
        ("has id", ["yes", "no"] * 30),
        ("sample", ["blood", "urine"] * 30),
        ("income", SHUFFLED * 7919 % 100_003),
    ],
)
def test_what_only_looks_like_an_identifier_is_kept(name, values):
    assert read(values, name)[0].features == ("noise", name)


def test_column_kinds_overrules_what_is_detected():
    assert read(np.arange(60), column_kinds="x = 'number'")[1].ravel().tolist() == [*range(60)]
    schema, _ = read([1, 2.0, 3] * 2, "ward_id", column_kinds="'Ward ID' = 'category'")
    assert schema.form("ward_id").categories == ("1", "2", "3")
    with pytest.raises(DataError, match=r"no column 'wart' \(column-kinds\). Did you mean 'ward'"):
        read([1, 2], "ward", column_kinds="wart = 'number'")
    with pytest.raises(SettingsError, match="A kind is one of number, category"):
        read([1, 2], column_kinds="x = 'text'")


def test_ignoring_a_column_spares_one_with_a_sign():
    table("t.csv", **{"fat": [1, 2, 3], "fat %": [4, 5, 7]}, label="aab")
    assert load("t.csv", ignore_columns="Fat", num_clients=1).data_schema.features == ("fat %",)


def fitted(values, parts=1):
    def measure(windows):
        return sum(scaling.moments([part], windows) for part in np.array_split(values, parts))

    (fit,) = scaling.fit(measure, [True])
    return [fit.mean, fit.spread, fit.log]


@pytest.mark.parametrize("parts", [1, 7])
@pytest.mark.parametrize(
    ("centre", "spread", "far"),
    [
        (0, 1, []),
        (1.7e9, 300, []),
        (1.7e12, 30, []),
        (0, 1e-12, []),
        (0, 1, [999999] * 8),
        (50, 10, [-9999] * 150),
        (0, 1, [9999] * 8 + [1e12]),
        (0, 1, [-3.4e38] * 8),
        (1.7e9, 3000, [0] * 8),
    ],
)
def test_the_scale_is_that_of_the_usual_values(centre, spread, far, parts):
    usual = np.random.default_rng(0).normal(centre, spread, 400)
    mean, std, log = fitted(np.concatenate([usual, far, [np.nan]]), parts)
    assert (mean - usual.mean()) / spread == pytest.approx(0, abs=1e-4)
    assert (std, log) == (pytest.approx(usual.std(), rel=1e-6, abs=0), bool(far))


@pytest.mark.parametrize("values", [[0] * 97 + [1] * 3, [0] * 90 + [*range(500, 5500, 500)]])
def test_a_column_of_mostly_zeros_is_only_standardised(values):
    assert fitted(np.array(values, float)) == pytest.approx([np.mean(values), np.std(values), 0])


@pytest.mark.parametrize("kind", ["sentinel", "timestamps"])
def test_a_feature_with_an_awkward_scale_is_learnt(kind):
    signal, noise = np.random.default_rng(0).normal(size=(2, 400))
    sentinel = np.where(np.arange(400) % 50, signal, 999999)
    table(
        "t.csv",
        a=sentinel if kind == "sentinel" else 1.7e9 + 300 * signal,
        b=noise,
        label=signal > 0,
    )
    assert quick(None, dataset="t.csv", rounds=10, partition="iid").history[-1]["accuracy"] > 0.9


def test_rows_without_a_label_are_left_out_and_counted():
    labels = ["a", "", "b", "NA", "a", "?", "b"]
    task = load(table("t.csv", x=[1, "slip", 2, 3, 4, 5, 6], label=labels), num_clients=1)
    assert len(task.data.train) + len(task.data.test) == 4
    assert "Note: left out 3 rows without a label: lines 3, 5, 7." in task.data_account


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["007", "010", "020"], ("007", "010", "020")),
        (["0.5", "0.50", "1.0", "1"], ("0.5", "1")),
        (["+", "-"], ("+", "-")),
        ([*range(2, 11), *"AJKQ"], (*map(str, range(2, 11)), *"AJKQ")),
        ([*range(100)], tuple(map(str, range(100)))),
        (["0", "1", "unknown"], ("0", "1", "unknown")),
    ],
)
def test_classes_are_named_as_written(labels, classes):
    path = table("t.csv", x=np.arange(4 * len(labels)) / 7, label=labels * 4)
    assert load(path).classes == classes


def test_many_whole_numbers_are_not_taken_for_classes():
    values = np.random.default_rng(0).normal(240, 50, 900)
    with pytest.raises(DataError, match="Set label-kind to class or number"):
        load(table("t.csv", x=values / 7, label=values.astype(int)))
    assert load("t.csv", label_kind="number").data_schema.label.mean == pytest.approx(240, abs=5)
    assert load(table("t.csv", x=values / 7, label=values)).data_schema.label


def test_a_folder_of_tables_is_a_client_a_file():
    hospitals()
    Path("hospitals/README.txt").write_text("Exports of May")
    Path("hospitals/~$west.xlsx").write_text("Excel's lock")
    task = load("hospitals", test_fraction=0)
    schema = task.data_schema
    assert (schema.clients, [*map(len, task.data.members)]) == (
        ("north", "south", "west"),
        [120, 150, 90],
    )
    assert {name: schema.form(name).kind for name in schema.features} == {
        **dict.fromkeys(["Age", "ST dep.", "Chol"], "number"),
        "Smoker": "yes/no",
        **{"Seen": "date", "Sex": "category", "Pain": "category"},
    }
    assert schema.form("Pain").categories == ("mild", "none", "severe")  # 9 rows, at three sites
    assert task.data_account[0] == "Read 360 rows from 3 parts (north: 120, south: 150, west: 90)."
    assert len(load("hospitals", partition="dirichlet").data.members) == 5


def test_files_that_are_saved_differently_give_the_same_inputs():
    hospitals()
    Path("plain").mkdir()
    for seed, (name, count) in enumerate({"north": 120, "south": 150, "west": 90}.items()):
        rows = patients(count, seed)
        cells = [["" if v is None else str(v) for v in row.values()] for row in rows]
        write(f"plain/{name}.csv", [list(rows[0]), *cells])
    assert contents(load("hospitals")) == contents(load("plain"))


def test_train_and_test_in_a_folder_are_no_clients():
    Path("set").mkdir()
    table("set/train.csv", x=np.arange(30) / 7, label="ab" * 15)
    table("set/sample_submission.csv", id=[1], label="a")
    table("set/test.csv", x=np.arange(1, 7) / 11, label="ab" * 3)
    data = load("set").data
    assert (len(data.train), len(data.members), len(data.test)) == (30, 5, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": "1010"}, "a has the label 'no', and b has '0'"),
        ({"label": "YNYN"}, "a has the label 'no', and b has 'N'"),
        ({"x": "MFMF"}, "'x' is of the kind number in a, and category in b"),
        ({"x": [f"{i}%" for i in range(4)]}, "number in a, and number in % in b"),
        ({"z": "1234"}, r"Only one of a and b has the columns \['z'\]"),
    ],
)
def test_files_that_disagree_are_refused(changes, message):
    Path("set").mkdir()
    usual = {"x": "1234", "label": ["yes", "no"] * 2}
    table("set/a.csv", **usual)
    table("set/b.csv", **usual | changes)
    with pytest.raises(DataError, match=message):
        load("set")


def test_nothing_is_fitted_to_rows_that_are_held_out():
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(size=200), "kind": rng.choice(["a", "b"], 200).astype(object)}
    columns["label"] = np.arange(200) % 2
    data = load(table("t.csv", **columns), fraction_evaluate=1).data
    held = [
        data.train.rows[own[split.held]]
        for own, split in zip(data.members, data.splits, strict=True)
    ]
    held = np.concatenate([*held, data.test.rows])
    assert len(held) > 40 + 30
    columns["x"][held] += 50
    columns["x"][held[:3]], columns["kind"][held] = np.nan, "new"
    assert load(table("t.csv", **columns), fraction_evaluate=1).data_schema == data.schema


def test_under_privacy_the_preparation_is_declared_and_shows_nothing_of_the_rows():
    def schema(seed, **settings):
        rng = np.random.default_rng(seed)
        ages = [*rng.normal(50, 9, 39), "?" if seed else 1]
        kinds = rng.choice(["M", "F", f"odd {seed}"], 40)
        table("t.csv", age=ages, sex=kinds, ok=["yes", "no"] * 20, label=rng.normal(size=40))
        return load("t.csv", **PRIVATE, **settings).data_schema

    with pytest.raises(SettingsError, match="declare the categories of 'sex'"):
        schema(0)
    with pytest.raises(SettingsError, match="declare the label's range"):
        schema(0, column_kinds="sex = ['M', 'F']")
    declared = "sex = ['M', 'F'], label = '-4 to 4', age = '0 to 100'"
    first = schema(0, column_kinds=declared)
    assert first == schema(1, column_kinds=declared)
    assert (first.shape, first.mean[0], first.label.std) == ((4,), 50, 2)


def test_a_resumed_run_notices_swapped_names_but_not_moved_columns():
    x, y = np.random.default_rng(0).normal(size=(2, 40))
    folder = quick(None, dataset=table("t.csv", x=x, y=y, label=x > 0)).folder
    table("t.csv", y=x, x=y, label=x > 0)
    with pytest.raises(RunFolderError, match="data is not what the run"):
        simulate(resume=folder, rounds=3)
    table("t.csv", label=x > 0, y=y, x=x)
    assert len(simulate(resume=folder, rounds=3).history) == 3


@pytest.mark.parametrize(
    ("name", "data"), [("table", "visits.csv"), ("logged", "visits.csv"), ("deep", "scans")]
)
def test_a_run_of_release_0_1_keeps_its_preparation(name, data):
    """Its id is a feature, 0.5 and 0.50 are two classes, and its scans have 8 bits.

    That release wrote these files, so they must never be written anew.
    """
    shutil.copytree(Path(__file__).parent / "fixtures/format-1-data", ".", dirs_exist_ok=True)
    before = json.loads(Path(name, "data.json").read_text())
    expected = np.load(f"{name}-predicted.npy")
    np.testing.assert_allclose(predict(name, data).probabilities, expected, atol=1e-6)
    found = simulate(resume=name, rounds=2).state_dict
    assert distance(found, torch.load(f"{name}-after-2.pt")) < 1e-6
    assert json.loads(Path(name, "data.json").read_text()).items() >= before.items()


def test_a_unit_that_only_one_file_has_is_asked_about():
    Path("set").mkdir()
    for name, unit in (("a", ""), ("b", " lb")):
        table(f"set/{name}.csv", mass=[f"{i}.5{unit}" for i in range(40)], label="xy" * 20)
    said = "Note: a.csv gives 'mass' no unit. Is it in lb, as in another file?"
    assert said in load("set").data.account
