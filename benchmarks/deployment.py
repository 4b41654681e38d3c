"""A round at three real sites on this machine. See docs/benchmarks.md."""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROUNDS = 5


def write_tables(folder):
    """300 patients with 13 numbers at each site."""
    for seed, name in enumerate("abc"):
        x = np.random.default_rng(seed).normal(size=(300, 13))
        header = ",".join([*(f"x{i}" for i in range(13)), "label"])
        rows = np.column_stack([x, x[:, 0] + x[:, 1] > 0])
        np.savetxt(folder / f"{name}.csv", rows, "%.4g", ",", header=header, comments="")


def seconds_a_round(folder, masked):
    """The median, without the first round and the last, which evaluates."""
    kit = Path(tempfile.mkdtemp(dir=folder))
    flag = "--secure-aggregation" if masked else "--no-secure-aggregation"
    for command in (
        ["init", kit, "--host", "127.0.0.1", "--sites", "a=a.csv,b=b.csv,c=c.csv", flag],
        ["rehearse", kit, "--rounds", str(ROUNDS), "--out", kit / "run"],
    ):
        program = [sys.executable, "-m", "fedbloom", "deploy", *command]
        subprocess.run(program, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    rows = list(csv.DictReader((kit / "run/metrics.csv").read_text().splitlines()))
    assert [row["clients"] for row in rows] == ["3"] * ROUNDS
    return statistics.median(float(row["seconds"]) for row in rows[1:-1])


def main():
    with tempfile.TemporaryDirectory() as name:
        write_tables(folder := Path(name))
        plain, masked = (seconds_a_round(folder, masked) for masked in (False, True))
    print(f"Plain {plain:.2f} s, masked {masked:.2f} s: {masked / plain:.1f}x")


if __name__ == "__main__":
    main()
