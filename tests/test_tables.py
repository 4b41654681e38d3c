import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from samples import KINDS, contents, load, table_rows, workbook, write

from fedbloom.data import format1, labels, numbers, problems
from fedbloom.data.schema import Schema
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
    "a separator after each row but the header": {"rows": [HEADER, *([*r, ""] for r in ROWS)]},
    "quotes after spaces": {
        "rows": [[f'"{c}"' for c in r] for r in [HEADER, *ROWS]],
        "separator": ", ",
    },
    "spaces": {"separator": "  "},
    "units": {"rows": [HEADER, *([f"{a} cm", f"${b}", c] for a, b, c in ROWS)]},
    "R's row names": {"rows": [HEADER, *([f"r{i}", *row] for i, row in enumerate(ROWS))]},
    "a sum without a word": {
        "rows": [*renamed("0", "1", "2"), ["180", "280000", "60"]],
    },
    "signs in the label's name": {"rows": [["length", "mass", "Diagnosis (+/-)"], *ROWS]},
    "a note below": {"rows": [*([c, a, b] for a, b, c in [HEADER, *ROWS]), ["Source: our farm"]]},
    "units below the header": {"rows": [HEADER, ["cm", "g", ""], *ROWS]},
    "totals": {
        "rows": [
            ["no.", *HEADER],
            *([str(i), *r] for i, r in enumerate(ROWS)),
            ["Total", "9", "9", "60"],
        ]
    },
    "notes over several lines": {
        "rows": [
            [*HEADER, "note"],
            *([*r, f'"seen {i} times,\nand well fed"'] for i, r in enumerate(ROWS)),
        ]
    },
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
        (("кот", "пёс", "чиж"), "cp1251", ""),
        (("kočka", "kůň", "pes"), "cp1250", ""),
        (("いぬ", "ねこ", "健康"), "shift_jis", ""),
        (("Größe", "Zürich", "é"), "cp850", "cp850"),
        (("é", "кот", "猫"), "utf-16", "cp850"),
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
    write("test.csv", [HEADER, *table_rows(3, seed=1)])  # it needs no site column
    apart = load("t.csv", partition="natural", client_column="site", test_data="test.csv")
    assert len(apart.test_data()) == 3
    with pytest.raises(SettingsError, match="the partition makes 2"):
        load("t.csv", partition="natural", client_column="site", num_clients=3)


def test_several_faults_are_reported_with_file_line_and_cause():
    bad = [["1", "2", '"cat\ncat"'], ["tall", "2", "cat"], ["1", "2O", "cat"], ["1", "2", "Cat"]]
    write("t.csv", [["Title"], HEADER, *ROWS[:3], [""], *bad, ["1", "2", "cat", "3"], *ROWS[3:]])
    write("test.csv", [HEADER, ["1", "2", "fish"]])
    with pytest.raises(DataError) as caught:
        load("t.csv", test_data="test.csv")
    for fault in [
        "t.csv, line 7: the label runs over several lines",
        "t.csv, line 9: column 'length' holds 'tall'",
        "t.csv, line 10: column 'mass' holds '2O'",
        "t.csv, line 11: the label 'Cat' is spelt 'cat' elsewhere",
        "t.csv, line 12: it has more cells",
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
        ("a,a,label\n1,2,x\n", "two columns named 'a'"),
        ("a;label\n1.234;x\n2.500;y\n", "line 2: '1.234' may have a decimal mark"),
        ("a;label\n1,5;x\n2.5;y\n", "line 3: column 'a' holds '2.5'"),
        ('a,label\n1,x\n2,"y\n3,x\n', "line 3: .*quote left open"),
        ("a,label\n1,x\n2,x\n", "only the class 'x'"),
        ("a,label\n" + "".join(f"1,x{i}\n" for i in range(50)), "these are not classes"),
        ("a,category,y\n1,2,0\n2,1,1\n", "both 'category' and 'y'"),
        ("a,label\n1,0\n2,1\n3,0\n4,l\n", "line 5: column 'label' holds 'l'"),
        ("a,label\n1,\n2,NA\n", "no row with a label"),
        ("a,,label\n1,2,x\n", "column 2 has values, but no name"),
        ("id,label\n1,x\n2,y\n", r"nor of features. Left out: 'id' \(identifier\)"),
        ("label,a,b\nx,1,2\ny,3\nx,4,5\n", "line 3: it has fewer cells than the table's 3"),
        ("a,label\n1,x\n1e300,y\n", "line 3: column 'a' holds '1e300', which is too large"),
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
        "feature_scaling": "none",
    }
    task = load("t.csv", num_clients=1, **settings)
    assert (task.data.train.inputs.tolist(), task.classes) == ([[1234], [2500]], ("NA", "EU"))


def test_a_file_past_the_limit_is_refused_unread():
    with Path("t.csv").open("wb") as file:
        file.truncate(problems.MAX_BYTES + 1)
    with pytest.raises(DataError, match="the limit for one file"):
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
    (found,) = numbers.parse(pa.array([text]), mark)
    assert np.isnan(found) if value is None else found == value


def test_classes_are_sorted_by_value_then_by_name():
    assert labels.ordered(["b10", "10", "B2", "-1", "2", "a"]) == (
        "-1",
        "2",
        "10",
        "a",
        "B2",
        "b10",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_letters_are_known_where_they_come_only_after_many_numbers(encoding):
    rows = [[f"{i / 7:.12f}", "1.5", "a"] for i in range(20_000)] + [["1", "2", "собака"]] * 2
    assert load(write("t.csv", [HEADER, *rows], encoding=encoding)).classes == ("a", "собака")


@pytest.mark.parametrize(
    ("where", "order", "options"),
    [
        ("last", [0, 1, 2], {}),
        ("3", [0, 1, 2], {"newline": ",\r\n"}),
        ("first", [2, 0, 1], {"separator": "\t"}),
        (1, [2, 0, 1], {"separator": ", "}),
        ("2", [0, 2, 1], {"separator": ";", "rows": COMMAS}),
    ],
)
@pytest.mark.parametrize("header", [False, True])
def test_a_label_can_be_named_by_its_place(where, order, options, header):
    options = dict(options)
    rows = [[a, b, str(KINDS.index(c) + 1)] for a, b, c in options.pop("rows", ROWS)]
    rows = [[row[i] for i in order] for row in [["a", "b", "c"]] * header + rows]
    task = load(write("t.csv", rows, **options), label_column=where)
    assert contents(task) == contents(load(write("clean.csv", [HEADER, *ROWS])))


def test_a_workbook_and_parquet_read_like_the_csv():
    clean = contents(load(write("clean.csv", [HEADER, *ROWS])))
    typed = [[float(a), float(b), c] for a, b, c in ROWS]
    sheets = {"About": [["label", "the animal"]], "Data": [["Animals"], [], HEADER, *typed]}
    assert contents(load(workbook("t.xlsx", sheets))) == clean
    assert contents(load("t.xlsx", decimal=",")) == clean  # as set for the CSVs beside it
    assert contents(load(workbook("text.xlsx", {"S": [HEADER, *COMMAS]}))) == clean
    assert contents(load(workbook("bare.xlsx", {"S": typed}), label_column="last")) == clean
    table = pa.table(dict(zip(HEADER, zip(*typed, strict=True), strict=True)))
    table = table.set_column(2, "label", table["label"].dictionary_encode())
    pyarrow.parquet.write_table(table.append_column("tags", [[[1]] * 60]), "t.parquet")
    assert contents(load("t.parquet", decimal=",")) == clean


def test_a_merged_cell_holds_for_all_its_rows():
    rows = [["patient", *HEADER], *([f"p{i // 3}", *row] for i, row in enumerate(ROWS))]
    merged = [(first, 0, first + 2, 0, rows[first][0]) for first in range(1, 61, 3)]
    assert contents(load(workbook("t.xlsx", {"S": rows}, merged))) == contents(
        load(write("t.csv", rows))
    )


def test_faults_of_a_workbook_are_named():
    with pytest.raises(DataError, match=r"t\.xlsx, row 4: column 'mass' holds 'heavy'"):
        load(workbook("t.xlsx", {"S": [[], HEADER, ROWS[0], ["1", "heavy", "cat"], *ROWS]}))
    with pytest.raises(DataError, match="a table in both '2025' and '2026'"):
        load(workbook("t.xlsx", {"2025": [HEADER, *ROWS], "2026": [HEADER, *ROWS[:9]]}))
    with pytest.raises(DataError, match="is not an Excel workbook"):
        load(write("t.xlsx", [HEADER, *ROWS]))
    with pytest.raises(DataError, match="is not a Parquet file"):
        load(write("t.parquet", [HEADER, *ROWS]))


def test_the_limit_is_on_the_unpacked_size(monkeypatch):
    monkeypatch.setattr(problems, "MAX_BYTES", 50_000)
    long = [[f"{i}" + "x" * 10_000, "a"] for i in range(9)]
    workbook("long.xlsx", {"S": [["a", "label"], *long]})
    workbook("far.xlsx", {"S": [["a", "label"], *[[]] * 2000, [1]]})
    pyarrow.parquet.write_table(
        pa.table({"a": ["x" * 1000] * 100, "label": [0] * 100}), "t.parquet"
    )
    for name in ("long.xlsx", "far.xlsx", "t.parquet"):
        assert Path(name).stat().st_size < 10_000
        with pytest.raises(DataError, match=r"unpacks to .* the limit for one file is 50,000"):
            load(name)


def test_the_libraries_for_tables_load_only_for_a_table():
    code = "import sys, fedbloom; fedbloom.simulate(rounds=1, kernels=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fedbloom.data.own" in loaded
    assert not {"pyarrow", "chardet", "python_calamine"} & set(loaded)


@pytest.mark.parametrize("then", ["utf-8-sig", "cp1252", "gb18030"])
def test_a_run_of_release_0_1_reads_its_letters_as_it_did(then):
    data = "a,label\n1,猫犬\n".encode("utf-8" if then == "utf-8-sig" else "gbk")
    schema = Schema(classes=(data.decode(then).split(",")[-1].strip(),), shape=(1,))
    assert format1.encoding(data, schema) == then
