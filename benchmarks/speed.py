"""fedbloom's default engine against its peers and an earlier release. See docs/benchmarks.md."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tomli_w
import torch

from fedbloom.config import read_toml
from fedbloom.engines import machine, superlink
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import Settings

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
USUAL = "momentum = 0.9\nmax-grad-norm = 'auto'"
COMPARE = "--partition labels --num-clients 10 --rounds 30 --local-epochs 2 --learning-rate 0.05"


class Run(NamedTuple):
    name: str
    workload: str  # a file in workloads/, or else the arguments of a command that is timed whole
    goals: dict[str, float]  # by what it is held against
    changes: str = ""
    engine: str = "local"
    goal_with_avx2: float = 1.5


RUNS = [
    Run("silo, lenet", "silo", {"pfl-research": 4}),
    Run("silo, LeNet", "silo", {"pfl-research": 3.5}, "model = 'user_models:LeNet'"),
    Run("silo, Padded", "silo", {"release": 4}, "model = 'user_models:Padded'"),
    Run("silo, three_blocks", "silo", {"release": 4}, "model = 'user_models:three_blocks'"),
    Run("silo, Wide", "silo", {"pfl-research": 2}, "model = 'user_models:Wide'"),
    Run("resnet18", "cifar", {"pfl-research": 1.2}, goal_with_avx2=1),
    Run("device", "device", {"pfl-research": 3, "JAX": 2}),
    Run("device, momentum and clipping", "device", {"release": 5}, USUAL),
    Run("device, the same, FedProx", "device", {"release": 5}, f"{USUAL}\nalgorithm = 'fedprox'"),
    Run("device, the same, FedNova", "device", {"release": 5}, f"{USUAL}\nalgorithm = 'fednova'"),
    Run("device, SCAFFOLD", "device", {"release": 3}, "algorithm = 'scaffold'"),
    Run("fedbloom run", "run", {"release": 2}),
    Run("compare on digits", f"compare {COMPARE}", {"release": 3}),
    Run("silo, --engine flower", "silo", {"Flower": 7}, engine="flower"),
]


class Timing(NamedTuple):
    seconds: float
    accuracy: float

    def __str__(self):
        return f"{self.seconds:.3g} | {self.accuracy:.1%}"


class Contest:
    """One run's problem, in a folder from which every contender reads it."""

    def __init__(self, run, folder):
        self.run, self.folder, path = run, folder, HERE / "workloads" / f"{run.workload}.toml"
        self.command, self.settings = run.workload.split(), None
        if path.exists():
            self.settings = read_toml(path) | tomllib.loads(run.changes)
            self.settings["data-dir"] = str(ARGS.data_dir)
            if run.workload == "cifar":
                self.settings["dataset"] = str(ARGS.cifar)
            (folder / "run.toml").write_text(tomli_w.dumps(self.settings))
            self.command = ["run", folder / "run.toml", "--engine", run.engine]

    def ours(self, source=HERE.parent, env=None):
        out = Path(tempfile.mkdtemp(dir=self.folder))
        env = os.environ | (env or {}) | {"PYTHONPATH": f"{source}{os.pathsep}{PEERS}"}
        viewing = source != HERE.parent and ":LeNet" in self.run.changes
        options = ["--out", out, *["--model", "user_models:ReshapedLeNet"] * viewing]
        started = time.perf_counter()
        self._call([sys.executable, "-m", "fedbloom", *self.command, *options], env)
        whole = time.perf_counter() - started
        histories = [RunFolder(run).history() for run in RunFolder(out).inner_runs() or [out]]
        accuracy = statistics.mean(history[-1]["accuracy"] for history in histories)
        if not self.settings:
            return Timing(whole, accuracy)
        # A run always evaluates its last round, which the peers' clocks leave out.
        counted = histories[0][1 : None if self.settings.get("evaluate-every", 1) else -1]
        return Timing(statistics.median(row["seconds"] for row in counted), accuracy)

    def other(self, name):
        """At its best, of the ways to run it."""
        if name == "release":
            return self.ours(release())
        self._share()
        if name == "Flower":
            return min(self._flower(more) for more in ("", "client-resources-num-cpus=1"))
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={machine.cores()}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={superlink.free_port()}"]
        ways = {
            "pfl-research": [[*start, PEERS / "pfl_research.py"] for start in ([], torchrun)],
            "JAX": [[PEERS / "jax_loop.py", way] for way in ("scan", "vmap")],
        }
        return min(self._peer([sys.executable, *way], os.environ) for way in ways[name])

    def _share(self):
        with chdir(PEERS):
            loaded = Experiment(Settings.parse(self.settings | {"kernels": False})).workload
        task, folder = loaded.task, self.folder
        (folder / "settings.json").write_text(json.dumps(loaded.settings.values()))
        (folder / "members.json").write_text(json.dumps([m.tolist() for m in task.members]))
        torch.save(loaded.model, folder / "initial.pt")
        for name, part in (("train", task.data.train), ("test", task.data.test)):
            inputs = task.data_schema.prepare(part.inputs[part.rows])
            torch.save((inputs, torch.tensor(part.labels)), folder / f"{name}.pt")

    def _flower(self, resources):
        scratch, nodes = superlink.new_scratch(), f"num-supernodes={self.settings['num-clients']}"
        command = ["flwr", "run", PEERS, "--stream", "--federation-config", f"{nodes} {resources}"]
        with superlink.private(scratch, scratch / "log", {"BENCHMARK": str(self.folder)}) as link:
            return self._peer(command, link.env)

    def _peer(self, command, env):
        (path := self.folder / "result.json").unlink(missing_ok=True)
        self._call(command, {**env, "BENCHMARK": str(self.folder)})
        result = json.loads(path.read_text())
        return Timing(statistics.median(result["seconds"][1:]), result["accuracy"])

    def _call(self, command, env):
        done = subprocess.run(command, env=env, cwd=self.folder, capture_output=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{(done.stdout + done.stderr).decode()[-3000:]}")


@cache
def release():
    """Its source, from this clone's history."""
    archive = subprocess.check_output(["git", "archive", ARGS.release], cwd=HERE.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder := Path(SCRATCH, "release"), filter="data")
    # So that Python's and the kernels' compiled code is in the caches.
    for source, env in ((folder, {}), (HERE.parent, {}), (HERE.parent, AVX2)):
        Contest(Run("", "run --model lenet --rounds 1", {}), Path(SCRATCH)).ours(source, env)
    return folder


def line(name, ours, against, theirs, goal):
    ratio = theirs.seconds / ours.seconds
    verdict = f"{goal:g}x" + ", missed" * (ratio < goal)
    print(f"| {name} | {ours} | {against} | {theirs} | **{ratio:.1f}x** | {verdict} |", flush=True)


def table(runs, avx2):
    print("\n| Run | Seconds | Accuracy | Against | Seconds | Accuracy | Ratio | Goal |")
    print("|---" * 8 + "|")
    for run in runs:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            contest = Contest(run, Path(folder))
            ours = contest.ours(env=AVX2 if avx2 else None)
            if avx2:
                line(run.name, ours, "release", contest.ours(release(), AVX2), run.goal_with_avx2)
            for against, goal in {} if avx2 else run.goals.items():
                line(run.name, ours, against, contest.other(against), goal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="Parts of the runs' names.")
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/fedbloom"))
    parser.add_argument("--cifar", type=Path, help="An image folder, for resnet18.")
    parser.add_argument("--release", default="cb5556f", help="The commit of release 0.1.")
    parser.add_argument("--cpu", nargs="+", choices=["own", "avx2"], default=["own", "avx2"])
    ARGS = parser.parse_args()
    ARGS.data_dir, ARGS.cifar = (
        ARGS.data_dir.expanduser().absolute(),
        ARGS.cifar and ARGS.cifar.absolute(),
    )
    chosen = [run for run in RUNS if any(part in run.name for part in ARGS.only)]
    with tempfile.TemporaryDirectory() as SCRATCH:
        release()
        for cpu in ARGS.cpu:
            table([run for run in chosen if ARGS.cifar or run.workload != "cifar"], cpu == "avx2")
