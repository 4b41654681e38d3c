"""A round at three real sites on this machine, against release 0.1. See docs/benchmarks.md."""

import argparse
import csv
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 5


def write_tables(folder):
    """300 patients with 13 numbers at each site."""
    for seed, name in enumerate("abc"):
        x = np.random.default_rng(seed).normal(size=(300, 13))
        header = ",".join([*(f"x{i}" for i in range(13)), "label"])
        rows = np.column_stack([x, x[:, 0] + x[:, 1] > 0])
        np.savetxt(folder / f"{name}.csv", rows, "%.4g", ",", header=header, comments="")


def seconds_a_round(source, folder, masked):
    """The median, without the first round and the last, which evaluates."""
    kit = Path(tempfile.mkdtemp(dir=folder))
    flag = "--secure-aggregation" if masked else "--no-secure-aggregation"
    for command in (
        ["init", kit, "--host", "127.0.0.1", "--sites", "a=a.csv,b=b.csv,c=c.csv", flag],
        ["rehearse", kit, "--rounds", str(ROUNDS), "--out", kit / "run"],
    ):
        env = os.environ | {"PYTHONPATH": str(source)}
        program = [sys.executable, "-m", "fedbloom", "deploy", *command]
        subprocess.run(program, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    rows = list(csv.DictReader((kit / "run/metrics.csv").read_text().splitlines()))
    assert [row["clients"] for row in rows] == ["3"] * ROUNDS
    return statistics.median(float(row["seconds"]) for row in rows[1:-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="cb5556f", help="The commit of release 0.1.")
    archive = subprocess.check_output(["git", "archive", parser.parse_args().release], cwd=ROOT)
    with tempfile.TemporaryDirectory() as name, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(release := Path(name, "release"), filter="data")
        write_tables(folder := Path(name))
        print("| Round | Seconds | Release | Ratio |\n|---|---|---|---|")
        for masked in (False, True):
            ours, theirs = (seconds_a_round(source, folder, masked) for source in (ROOT, release))
            kind = "Masked" if masked else "Plain"
            print(f"| {kind} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
