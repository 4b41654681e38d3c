"""The local engine's workers: real processes, started by scripts that have no main guard."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, quick, same

from fedbloom import simulate
from fedbloom.errors import SettingsError
from fedbloom.runs.folder import RunFolder

PRELUDE = """
import json, os, signal, sys, tempfile, threading, time
from pathlib import Path
import psutil
from federations import *

MAIN = os.getpid()

class Slow(Blobs):
    '''Each process that trains leaves a file. The first waits for a worker, if told to.'''
    wait = 0

    def augment(self, inputs):
        Path(f"{os.getpid()}.pid").touch()
        time.sleep(0.003 + self.wait * (len([*Path().glob("*.pid")]) == 1))
        return inputs

def trainers():
    return len([path.unlink() for path in Path().glob("*.pid")])

def check(task, expected, workers=2, **settings):
    settings = {"rounds": 6, "num_clients": 11, "algorithm": "scaffold"} | settings
    shared = quick(task, workers=workers, **settings)
    assert (found := trainers()) == expected, found
    assert not [p for p in psutil.Process().children() if "tracker" not in str(p.cmdline())]
    alone = quick(Blobs, workers=1, **settings)
    assert same(shared.state_dict, alone.state_dict)
    assert without_times(shared.history) == without_times(alone.history)
"""
RNG, SIZES = np.random.default_rng(0), []
# With a thread of its own, as in a notebook, a process starts new ones as on Windows and macOS.
UNFORKED = "threading.Thread(target=time.sleep, args=(999,), daemon=True).start()\n"
forks = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


def script(text, typed=""):
    Path("script.py").write_text(PRELUDE + text)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@forks
def test_the_number_of_workers_changes_no_bit():
    script(f"""
for algorithm in {ALGORITHMS}:
    check(Slow, 3, workers=3, algorithm=algorithm, fraction_evaluate=0.5, stragglers=0.3)
check(Slow, 2, secure_aggregation=True, rounds=3)

class Long(Slow):  # its test set is shared out, and float64 shows every rounding
    evaluation_batch_size = 8
    def test_data(self):
        return blobs(900, 0)

torch.set_default_dtype(torch.float64)
a, b = (quick(Long, workers=n, rounds=3, num_clients=11, algorithm="fednova") for n in (1, 4))
assert same(a.state_dict, b.state_dict) and without_times(a.history) == without_times(b.history)
""")


@forks
def test_what_goes_wrong_in_a_worker_is_done_again_here():
    said = script(
        """
class Dies(Slow):
    def augment(self, inputs):
        super().augment(inputs)
        if os.getpid() != MAIN:
            os.kill(os.getpid(), signal.SIGKILL)
        return inputs

class Fails(Slow):
    def augment(self, inputs):
        super().augment(inputs)
        assert os.getpid() == MAIN
        return inputs

class Stops(Slow):
    def augment(self, inputs):
        super().augment(inputs)
        if os.getpid() != MAIN:
            Path("seen").touch()
        if Path("seen").exists() and not Path("stopped").exists():
            breakpoint()
        return inputs

class DiesLate(Slow):
    # On the first job that it takes, after which the other worker has finished later ones.
    def augment(self, inputs):
        super().augment(inputs)
        if os.getpid() != MAIN and not Path("chosen").exists():
            Path("chosen").touch()
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        return inputs

for task in (Dies, Fails, Stops):
    check(task, 2)
check(DiesLate, 3, workers=3)
""",
        typed="p os.getpid() == MAIN, Path('stopped').touch()\nc\n",
    )
    assert "(True, None)" in said


@forks
def test_a_fork_reads_an_open_file_at_its_own_position():
    script("""
class Reads(Slow):
    def __init__(self):
        self.file = tempfile.TemporaryFile(buffering=0)
        self.file.write(bytes(range(256)))

    def augment(self, inputs):
        self.file.seek(place := os.getpid() % 256)
        super().augment(inputs)
        if self.file.read(1)[0] != place:
            Path("misread").touch()
        return inputs

check(Reads(), 2)
assert not Path("misread").exists()
""")


def test_a_new_process_gets_a_scripts_classes_and_what_cannot_be_pickled_stays_here():
    script(f"""{UNFORKED}
from fedbloom.engines import pool
pool._WORTH_A_NEW_PROCESS = 0.3

(task := Slow()).wait = 0.05
check(task, 2, rounds=12)

(task := Slow()).lock = threading.Lock()
check(task, 1)
""")


def test_a_new_process_that_finds_other_data_is_not_used():
    script(f"""{UNFORKED}
from fedbloom.engines import pool
pool._WORTH_A_NEW_PROCESS = 0.3

class Elsewhere(Slow):
    def train_data(self, client_id):
        if os.getpid() == MAIN:
            return super().train_data(client_id)
        Path("loaded").touch()
        return blobs(50, 77)

    def augment(self, inputs):
        if os.getpid() == MAIN:
            time.sleep(0.003 if Path("loaded").exists() else 0.05)
        elif len(inputs) > 2:  # not in its trial batch
            super().augment(inputs)
        return inputs

check(Elsewhere, 0, rounds=12)
assert Path("loaded").exists()
""")


@forks
def test_a_short_run_starts_no_worker_and_nor_does_one_without_memory():
    script("""
quick(Blobs)  # loads what a first step needs
check(Slow, 1, rounds=1, num_clients=3)
memory = psutil.virtual_memory()
psutil.virtual_memory = lambda: memory._replace(available=3.2 * psutil.Process().memory_info().rss)
check(Slow, 3, workers=8)
psutil.virtual_memory = lambda: memory._replace(available=0)
check(Slow, 1, workers=8)
""")


@forks
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_leaves_no_worker_and_resumes_to_the_bit(stop, survivors, tmp_path):
    settings = {"algorithm": "scaffold", "num_clients": 11, "model": "lenet", "local_epochs": 1}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    (scratch := tmp_path / "scratch").mkdir()
    command = ["fedbloom", "run", *options, "--rounds=999", "--workers=3", "--out=run"]
    env, folder = os.environ | {"TMPDIR": str(scratch)}, RunFolder(tmp_path / "run")
    # A test run in the background ignores Ctrl-C, and so would its children.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    own = {"env": env, "stdout": subprocess.PIPE, "process_group": 0, "preexec_fn": heeding}
    with subprocess.Popen(command, **own) as process:
        for line in process.stdout:
            if line.startswith(b"round") and len(survivors()) == 3 and b"round 1/" not in line:
                break
        (os.kill if stop == signal.SIGKILL else os.killpg)(process.pid, stop)
        process.communicate(timeout=60)  # a worker would hold the pipe open
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert (survivors(), list(scratch.glob("fedbloom*"))) == ([], [])
    rounds = len(folder.history()) + 3
    resumed = simulate(resume=folder.path, rounds=rounds, progress=False)
    assert same(resumed.state_dict, simulate(**settings, rounds=rounds, progress=False).state_dict)


@forks
def test_a_comparison_runs_side_by_side_and_gives_the_same_runs():
    said = script("""
from fedbloom.cli.main import main
for workers in "13":
    main(f"compare --task __main__:Slow --seeds 0,1 --rounds 2 --local-epochs 1 --batch-size 8 "
         f"--num-clients 1 --workers {workers} --out {workers}".split())
    assert trainers() == int(workers)
""")
    assert said.count("Finished 2 rounds") == 2 * 8
    for run in (runs := RunFolder(Path("1")).inner_runs()):
        assert same(*(torch.load(Path(out, run.name, "model.pt")) for out in "13"))
    assert len(runs) == 8


class Draws(Blobs):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def augment(self, inputs):
        return inputs + self.rng.normal()


class DrawsFromAGlobal(Blobs):
    def augment(self, inputs):
        return inputs * RNG.normal()


class DrawsFromAnIterator(Blobs):
    factors = itertools.count(1)

    def augment(self, inputs):
        return inputs / next(self.factors)


class Collects(Blobs):
    def augment(self, inputs):
        return noted(inputs)


def noted(inputs):
    SIZES.append(len(inputs))
    return inputs


class CountsInItsClass(Blobs):
    counts = Counter()  # noqa: RUF012

    def augment(self, inputs):
        self.counts["batches"] += 1
        return inputs


def collects_outside():
    sizes = []

    class Inner(Blobs):
        def augment(self, inputs):
            sizes.append(len(inputs))
            return inputs

    return Inner


class Smooths(Blobs):
    def __init__(self):
        self.mean = None

    def augment(self, inputs):
        self.mean = 0.9 * (self.mean or 0) + 0.1 * inputs.numpy().mean()
        return inputs - self.mean


class Warming(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (Draws, "Draws.rng"),
        (Smooths, "Smooths.mean"),
        (DrawsFromAGlobal, "RNG"),
        (Collects, "SIZES"),
        (CountsInItsClass, "CountsInItsClass.counts"),
        (collects_outside(), "sizes"),
        (DrawsFromAnIterator, "loss depends on"),
        (type("T", (Blobs,), {"model": lambda _: Warming()}), "Warming.steps"),
    ],
)
def test_state_that_passes_from_client_to_client_keeps_them_in_turn(task, name, capsys):
    simulate(task=task, workers=2, rounds=1)
    assert f"{name} changes from batch to batch" in capsys.readouterr().out


@forks
def test_state_that_only_a_late_client_touches_is_not_lost_in_a_worker():
    said = script("""
class Logs(Slow):
    def __init__(self):
        self.seen = []

    def augment(self, inputs):
        if len(inputs) == 7:  # the last batch of client 5, which has 55 examples
            self.seen.append(1)
        return super().augment(inputs)

task = Logs()
simulate(task=task, workers=3, rounds=6, num_clients=11, local_epochs=1, batch_size=8)
assert trainers() > 1
assert len(task.seen) == 6, task.seen
""")
    assert said.count("Logs.seen changes from batch to batch") == 1


def test_a_cache_of_examples_is_no_such_state(capsys):
    class Cached(torch.utils.data.Dataset):
        def __init__(self, data):
            self.data, self.cache = data, {}

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.cache.setdefault(index, self.data[index])

    task = type("T", (Blobs,), {"train_data": lambda _, i: Cached(Blobs().train_data(i))})
    simulate(task=task, workers=2, rounds=1)
    assert "from batch to batch" not in capsys.readouterr().out


def test_workers_is_a_count():
    with pytest.raises(SettingsError, match="workers cannot be -1"):
        quick(workers=-1)
