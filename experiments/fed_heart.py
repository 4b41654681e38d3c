"""Splits the four hospitals' patients 66 to 34, as FLamby does for Fed-Heart-Disease.

Give the folder with UCI's processed.*.data files, and run this from its own folder.
"""

import argparse
from pathlib import Path

import numpy as np
from heart import SITES, WORDS, patients, write
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DATA = Path(__file__).resolve().parents[1] / "runs/fed-heart-data"


def as_flamby(rows):
    """Without slope, ca and thal, and then without the rows that have a gap."""
    rows = [{k: v for k, v in row.items() if k not in ("slope", "ca", "thal")} for row in rows]
    return [row for row in rows if "?" not in row.values()]


def split(rows, seed=0):
    order, cut = np.random.default_rng(seed).permutation(len(rows)), round(0.66 * len(rows))
    return [rows[i] for i in order[:cut]], [rows[i] for i in order[cut:]]


def by_scikit_learn(sites, seed):
    """The accuracy of a pooled logistic regression, which shows how much the split decides."""
    parts = [split(rows, seed) for rows in sites]
    train, test = ([row for part in parts for row in part[side]] for side in (0, 1))

    def examples(rows):
        features = [{k: v if k in WORDS else float(v) for k, v in [*r.items()][:-1]} for r in rows]
        return features, [row["diagnosis"] for row in rows]

    model = make_pipeline(DictVectorizer(sparse=False), StandardScaler(), LogisticRegression())
    return model.fit(*examples(train)).score(*examples(test))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uci", type=Path)
    uci = parser.parse_args().uci
    for name, prepared in (("flamby", as_flamby), ("raw", list)):
        parts = {s: split(prepared(patients(uci / f"processed.{s}.data"))) for s in SITES}
        for site, (train, _) in parts.items():
            write(DATA / name / "sites" / f"{site}.csv", train)
        write(DATA / name / "test.csv", [row for _, test in parts.values() for row in test])
    sites = [as_flamby(patients(uci / f"processed.{site}.data")) for site in SITES]
    found = np.array([by_scikit_learn(sites, seed) for seed in range(200)])
    print(f"scikit-learn, pooled: {found[0]:.1%} on this split.")
    print(f"Over 200 splits: {found.mean():.1%} ± {found.std(ddof=1):.1%}.")
