"""How time and memory grow with clients, cohorts, rounds and images. See docs/benchmarks.md."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from torch.utils.data import Subset

from fedbloom import Task, simulation
from fedbloom.config import read_toml
from fedbloom.settings import Settings
from fedbloom.tasks.supervised import Supervised

DEVICE = read_toml(Path(__file__).parent / "workloads/device.toml")


class SixtyEach(Task):
    """The device workload with 60 examples a client, however many clients there are."""

    def __init__(self, data_dir):
        self.settings_of_all = DEVICE | {"num-clients": 1, "data-dir": data_dir}

    def whole(self):
        if not hasattr(self, "loaded"):
            self.loaded = Supervised.load(Settings.parse(self.settings_of_all))
            self.examples = self.loaded.train_data(0)
        return self.loaded

    def __reduce__(self):
        return SixtyEach, (self.settings_of_all["data-dir"],)

    def model(self):
        return self.whole().model()

    def train_data(self, client_id):
        self.whole()
        return Subset(self.examples, range(client_id % 1000 * 60, client_id % 1000 * 60 + 60))


def _run(engine, settings, pipe):
    with tempfile.TemporaryDirectory() as out, simulation.opened(settings | {"out": out}) as run:
        simulation.Engine(engine).run(*run, pipe.send)


def watched(**settings):
    """Run in a new process. Gives seconds a round, and resident MB: each process's peak, and
    the server's and all processes' after each round."""
    os.sync()  # or this run would wait for the last one's files
    events, pipe = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("spawn").Process(
        target=_run, args=(ARGS.engine, settings, pipe)
    )
    child.start()
    peaks, server, rounds = {}, child.pid, []
    while child.is_alive():
        event, now = events.recv() if events.poll(0.1) else {}, {}
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                now[process.pid] = process.memory_info().rss / 1e6
                peaks[process.pid] = max(peaks.get(process.pid, 0), now[process.pid])
        server = event.get("pid", server)
        if "row" in event:
            rounds.append((event["row"]["seconds"], sum(now.values())))
    seconds, totals = zip(*rounds, strict=True)
    return {
        "seconds": statistics.median(seconds[1:]),
        "largest": max(peaks.values()),
        "server": peaks[server],
        "totals": totals,
    }


def report(what, first, second, unit):
    print(
        f"| {what} | {first:.4g} {unit} | {second:.4g} {unit} | {second / first:.2f} |", flush=True
    )


def clients(data_dir):
    shared = {k: v for k, v in DEVICE.items() if k not in ("dataset", "model", "partition")}
    shared |= {"task": SixtyEach(data_dir), "algorithm": "scaffold", "num-server-rounds": 15}
    few, many = (
        watched(**shared | {"num-clients": n, "fraction-train": 100 / n}) for n in (1000, 10_000)
    )
    report("SCAFFOLD's round, 1,000 and 10,000 clients", few["seconds"], many["seconds"], "s")
    report("Its largest process", few["largest"], many["largest"], "MB")
    shared = {"dataset": "synthetic", "algorithm": "scaffold", "rounds": 5, "local_epochs": 1}
    few, many = (watched(**shared, num_clients=n, fraction_train=100 / n) for n in (1000, 100_000))
    report(
        "SCAFFOLD's round, 1,000 and 100,000 synthetic clients",
        few["seconds"],
        many["seconds"],
        "s",
    )
    report("Its largest process", few["largest"], many["largest"], "MB")


def cohorts(_):
    shared = {"model": "resnet18", "num_clients": 160, "partition": "iid", "batch_size": 64}
    peaks = {
        n: watched(**shared, rounds=2, local_epochs=1, fraction_train=n / 160)["server"]
        for n in (10, 40, 160)
    }
    for few, many in ((10, 40), (40, 160)):
        what = f"The server with resnet18, {few} and {many} clients a round"
        report(what, peaks[few], peaks[many], "MB")


def rounds(_):
    totals = watched(algorithm="scaffold", rounds=500, local_epochs=1)["totals"]
    report("All processes, after round 50 and round 490", totals[49], totals[489], "MB")


LOAD = """
import sys, time
from fedbloom.settings import Settings
from fedbloom.tasks.supervised import Supervised
started = time.perf_counter()
Supervised.load(Settings.parse({"dataset": sys.argv[1], "data-dir": sys.argv[2]}))
seconds = time.perf_counter() - started
print(seconds, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1000)
"""


def images(_):
    rng, found = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        for i in range(60_000):
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
                f"{folder}/{i}.jpg"
            )
        for count in (6000, 60_000):
            table = Path(folder, f"{count}.csv")
            table.write_text("path,label\n" + "".join(f"{i}.jpg,{i % 10}\n" for i in range(count)))
            command = [sys.executable, "-c", LOAD, table, folder]
            found.append(
                [[*map(float, subprocess.check_output(command).split())] for _ in range(2)]
            )
    (first, again), (first_large, again_large) = found
    report("First load, 6,000 and 60,000 images", first[0], first_large[0], "s")
    report("Its process", first[1], first_large[1], "MB")
    report("Load from the cache", again[0], again_large[0], "s")


def start(_):
    def seconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - started

    times = [
        statistics.median(seconds(*a) for _ in range(5))
        for a in (["-c", ""], ["-m", "fedbloom", "--help"])
    ]
    report("An empty Python, and `fedbloom --help`", *times, "s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, images, clients, cohorts, rounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/fedbloom"))
    parser.add_argument("--engine", default="local")
    ARGS = parser.parse_args()
    print("| Measured | First | Second | Ratio |\n|---|---|---|---|")
    for name in ARGS.parts:
        parts[name](str(ARGS.data_dir.expanduser().absolute()))
