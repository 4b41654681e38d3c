"""Writes a table for each of the four hospitals of the UCI Heart Disease data.

The data is by Janosi, Steinbrunn, Pfisterer and Detrano (CC BY 4.0). Give the folder that has its
processed.*.data files. All 920 patients are kept, with their gaps.
"""

import argparse
import csv
from pathlib import Path

SITES = ("cleveland", "hungarian", "switzerland", "va")
COLUMNS = ("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak")
COLUMNS += ("slope", "ca", "thal")
WORDS = {
    "sex": {0: "F", 1: "M"},
    "cp": {1: "typical", 2: "atypical", 3: "non-anginal", 4: "asymptomatic"},
    "fbs": {0: "no", 1: "yes"},
    "restecg": {0: "normal", 1: "ST-T abnormal", 2: "hypertrophy"},
    "exang": {0: "no", 1: "yes"},
    "slope": {1: "up", 2: "flat", 3: "down"},
    "thal": {3: "normal", 6: "fixed", 7: "reversible"},
}


def patients(path):
    for *cells, severity in csv.reader(path.read_text().split()):
        row = dict(zip(COLUMNS, cells, strict=True))
        row |= {name: words[float(row[name])] for name, words in WORDS.items() if row[name] != "?"}
        yield row | {"diagnosis": "disease" if float(severity) > 0 else "healthy"}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uci", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for site in SITES:
        write(args.out / f"{site}.csv", [*patients(args.uci / f"processed.{site}.data")])
