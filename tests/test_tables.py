from pathlib import Path

import numpy as np
import pytest
from samples import KINDS, contents, load, table_rows, write

from fedbloom.data import labels, numbers, sheets
from fedbloom.errors import DataError, SettingsError

HEADER, ROWS = ["length", "mass", "label"], table_rows()
COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]


def renamed(*names):
    return [HEADER, *([*row[:2], names[KINDS.index(row[2])]] for row in ROWS)]


SAVED = {
    "byte-order mark and CRLF": {"encoding": "utf-8-sig", "newline": "\r\n"},
    "old Mac line ends": {"newline": "\r"},
    "Excel's Unicode text": {"encoding": "utf-16", "separator": "\t"},
    "semicolons": {"separator": ";"},
    "decimal commas": {"rows": [HEADER, *COMMAS], "separator": ";"},
    "quoted decimal commas": {"rows": [HEADER, *([f'"{c}"' for c in row] for row in COMMAS)]},
    "thousands": {
        "rows": [HEADER, *([a, f"{b[0]}.{b[1:]}", c] for a, b, c in COMMAS)],
        "separator": ";",
    },
    "header case and spaces": {"rows": [[" Length", "MASS ", " Label "], *ROWS], "separator": ", "},
    "index column": {"rows": [["", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]},
    "id column": {"rows": [["ID", *HEADER], *([f"p{i}", *row] for i, row in enumerate(ROWS))]},
    "title": {"rows": [["Animals; weighed in May", "", ""], ["sep=", ""], [""], HEADER, *ROWS]},
    "empty rows": {"rows": [HEADER, [""], *ROWS[:9], ["", "", ""], *ROWS[9:], [""]]},
    "trailing separators": {"newline": ",\n"},
    "label first": {"rows": [[c, a, b] for a, b, c in [HEADER, *ROWS]]},
    "numbers as labels": {"rows": renamed("2.0", "9", "10")},
    "Western Excel": {"rows": renamed("bête", "café", "Größe"), "encoding": "cp1252"},
    "Chinese Excel": {"rows": renamed("汽车", "猫", "飞机"), "encoding": "gbk"},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(how):
    saved = write("saved.csv", **{"rows": [HEADER, *ROWS]} | SAVED[how])
    assert contents(load(saved)) == contents(load(write("clean.csv", [HEADER, *ROWS])))


@pytest.mark.parametrize(
    ("names", "encoding", "setting"),
    [
        (("bête", "café", "Größe"), "cp1252", ""),
        (("汽车", "猫", "飞机"), "gbk", ""),
        (("é", "кот", "猫"), "utf-8", ""),
        (("кот", "пёс", "чиж"), "cp1251", "windows-1251"),
    ],
)
def test_labels_keep_their_letters(names, encoding, setting):
    assert (
        load(write("t.csv", renamed(*names), encoding=encoding), encoding=setting).classes == names
    )


def test_features_are_standardised_by_the_training_rows_alone():
    write("train.csv", [HEADER, *ROWS])
    write("test.csv", [["label", "mass", "length"], ["cat", "9000", "1"]])
    task = load("train.csv", test_data="test.csv")
    values = np.array([row[:2] for row in ROWS], float)
    expected = (np.array([1, 9000]) - values.mean(0)) / values.std(0)
    assert contents(task)[-2][0] == pytest.approx(expected)


def test_the_hold_out_is_stratified_and_seeded():
    path = write("t.csv", [HEADER, *table_rows(100, kinds=(0, 0, 0, 1, 2))])
    first, again, other = (load(path, seed=seed).data for seed in (0, 0, 1))
    assert np.bincount(first.test.labels).tolist() == [12, 4, 4]
    assert sorted([*first.train.rows, *first.test.rows]) == list(range(100))
    assert first.test.rows.tolist() == again.test.rows.tolist() != other.test.rows.tolist()


def test_the_natural_partition_makes_a_client_of_each_site():
    sites = ["site10", "site2", "site2"]
    write("t.csv", [["Site", *HEADER], *([sites[i % 3], *row] for i, row in enumerate(ROWS))])
    task = load("t.csv", partition="natural", client_column="site", test_fraction=0)
    assert (task.data_schema.clients, task.data_schema.features) == (
        ("site2", "site10"),
        ("length", "mass"),
    )
    assert [sorted(set(held.tolist())) for held in task.survey_data().labels] == [[1, 2], [0]]
    write("test.csv", [HEADER, *ROWS[:3]])  # it needs no site column
    apart = load("t.csv", partition="natural", client_column="site", test_data="test.csv")
    assert len(apart.test_data()) == 3
    with pytest.raises(SettingsError, match="the partition makes 2"):
        load("t.csv", partition="natural", client_column="site", num_clients=3)


def test_several_faults_are_reported_with_file_line_and_cause():
    bad = [["1", "2", ""], ["tall", "2", "cat"], ["1", "", "cat"], ["1", "2", "Cat"]]
    write(
        "t.csv",
        [["Title"], HEADER, *ROWS[:3], [""], *bad, ["1", "2", "cat", "3"], ["1", "nan", "NA"]],
    )
    write("test.csv", [HEADER, ["1", "2", "fish"]])
    with pytest.raises(DataError) as caught:
        load("t.csv", test_data="test.csv")
    for fault in [
        "t.csv, line 7: the label is empty",
        "t.csv, line 8: column 'length' holds 'tall'",
        "t.csv, line 9: column 'mass' is empty",
        "t.csv, line 10: the label 'Cat' is spelt 'cat' elsewhere",
        "t.csv, line 11: it has more cells",
        "t.csv, line 12: column 'mass' holds 'nan'",
        "t.csv, line 12: the label 'NA' looks missing",
        "test.csv, line 2: the label 'fish' is not in the training data",
    ]:
        assert fault in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,label\n", "no rows"),
        ("a,b,kind\n1,2,x\n1,2,class\n3,4,y\n", "no header names a column"),
        ("a,label\n1,01\n2,1\n", "line 3: '1' may be '01' or not"),
        ('path,label,note\na,x,"5 inch\nb,y,\n', "line 2: .*quote left open"),
        ("a,kind\n1,x\n", "label-column.*'a', 'kind'"),
        ("".join(f"c{i}," for i in range(30)) + "kind\n", r"'c5', \.\.\., 'c25'.*'kind'"),
        ("a,label,class\n1,x,2\n", "both 'label' and 'class'"),
        ("a,a,label\n1,2,x\n", "2 columns named 'a'"),
        ("a;label\n1.234;x\n2.500;y\n", "line 2: '1.234' may have a decimal mark"),
        ("a;label\n1,5;x\n2.5;y\n", "line 3: column 'a' holds '2.5'"),
        ('a,label\n1,x\n2,"y\n3,x\n', "line 3: .*quote left open"),
        ("a,label\n1,x\n2,x\n", "only the class 'x'"),
        ("a,label\n" + "".join(f"1,0.{i}1\n" for i in range(50)), "For regression"),
        ("PK\x03\x04\0\0", "Save it as CSV"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        load("t.csv", num_clients=1)


def test_settings_settle_what_is_ambiguous():
    Path("t.csv").write_text("a;who;kind\n1.234;Ann;NA\n2.500;Bo;EU\n")
    settings = {
        "label_column": "Kind",
        "ignore_columns": "who",
        "classes": "NA, EU",
        "decimal": ",",
    }
    task = load("t.csv", num_clients=1, **settings)
    assert (task.data.train.inputs.tolist(), task.classes) == ([[1234], [2500]], ("NA", "EU"))


def test_a_file_past_the_limit_is_refused_unread():
    with Path("t.csv").open("wb") as file:
        file.truncate(sheets.MAX_BYTES + 1)
    with pytest.raises(DataError, match="the limit for a CSV"):
        load("t.csv")


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("1 234,5", ",", 1234.5),
        ("\u22121.5E3", ".", -1500),
        ("1,23", ".", None),
        ("1e999", ".", None),
    ],
)
def test_numbers(text, mark, value):
    assert numbers.parse(text, mark) == value


def test_classes_are_sorted_by_value_then_by_name():
    assert labels.ordered(["b10", "10", "B2", "-1", "2", "a"]) == (
        "-1",
        "2",
        "10",
        "a",
        "B2",
        "b10",
    )
