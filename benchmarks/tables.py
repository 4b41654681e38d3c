"""How the time and memory to read a table grow with its size. See docs/benchmarks.md."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

SIZES = [((100_000, 20), (1_000_000, 20)), ((500, 2_000), (500, 20_000))]


def write(path, rows, columns):
    """An id, a date, a label, and of the rest a fifth categories and the others numbers."""
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    table = {
        "patient_id": np.char.add("P", (np.arange(rows) // 2).astype(str)),
        "seen": np.datetime64("2020-01-01") + rng.integers(1500, size=rows),
        "label": rng.choice(["ill", "well"], rows),
    }
    for i in range(columns - 3):
        numbers = pa.array(rng.normal(size=rows).round(4), mask=rng.random(rows) < 0.02)
        table[f"x{i}"] = numbers if i % 5 else rng.choice(["low", "usual", "high", "?"], rows)
    pyarrow.csv.write_csv(pa.table(table), path)


def read(path):
    """Seconds and added MB at the peak, from the path to the clients' prepared inputs."""
    from fedbloom.settings import Settings
    from fedbloom.tasks.supervised import Supervised

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    Supervised.load(Settings.parse({"dataset": str(path)}))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, (peak - before) / 1e6


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    print("| Rows x columns | Seconds | MB | Ten times that | Seconds | MB | Ratios |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for pair in SIZES:
            cells, found = [], []
            for rows, columns in pair:
                apart(write, path, rows, columns)
                found.append(np.median([apart(read, path) for _ in range(3)], axis=0))
                cells += [f"{rows:,} x {columns:,}", f"{found[-1][0]:.2f}", f"{found[-1][1]:.0f}"]
            print(f"| {' | '.join(cells)} | {{:.1f}}, {{:.1f}} |".format(*found[1] / found[0]))


if __name__ == "__main__":
    main()
