"""fedbloom's default engine against its peers. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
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
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
COMPARE = "--partition labels --num-clients 10 --rounds 30 --local-epochs 2 --learning-rate 0.05"


class Run(NamedTuple):
    name: str
    workload: str  # a file in workloads/, or else the arguments of a command that is timed whole
    peers: tuple[str, ...] = ("pfl-research",)
    model: str = ""  # in peers/user_models.py
    engine: str = "local"


RUNS = [
    Run("silo, lenet", "silo"),
    *(Run(f"silo, {m}", "silo", model=m) for m in ("LeNet", "Padded", "three_blocks", "Wide")),
    Run("resnet18", "cifar"),
    Run("device", "device", ("pfl-research", "JAX")),
    Run("silo, --engine flower", "silo", ("Flower",), engine="flower"),
    Run("fedbloom run", "run", ()),
    Run("compare on digits", f"compare {COMPARE}", ()),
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
            self.settings = read_toml(path)
            if run.model:
                self.settings["model"] = f"user_models:{run.model}"
            self.settings["data-dir"] = str(ARGS.data_dir)
            if run.workload == "cifar":
                self.settings["dataset"] = str(ARGS.cifar)
            (folder / "run.toml").write_text(tomli_w.dumps(self.settings))
            self.command = ["run", folder / "run.toml", "--engine", run.engine]

    def ours(self):
        out = Path(tempfile.mkdtemp(dir=self.folder))
        env = os.environ | {"PYTHONPATH": f"{HERE.parent}{os.pathsep}{PEERS}"}
        started = time.perf_counter()
        self._call([sys.executable, "-m", "fedbloom", *self.command, "--out", out], env)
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
        (folder / "members.json").write_text(json.dumps([m.tolist() for m in task.data.members]))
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


def table(runs):
    print("| Run | Seconds | Accuracy | Peer | Seconds | Accuracy | Ratio |\n" + "|---" * 7 + "|")
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(run, Path(folder))
            if not run.peers:
                contest.ours()  # puts the kernels in the cache
                print(f"| {run.name} | {contest.ours()} | | | | |", flush=True)
            ours = contest.ours() if run.peers else None
            for peer in run.peers:
                theirs = contest.other(peer)
                ratio = f"**{theirs.seconds / ours.seconds:.1f}x**"
                print(f"| {run.name} | {ours} | {peer} | {theirs} | {ratio} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="Parts of the runs' names.")
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/fedbloom"))
    parser.add_argument("--cifar", type=Path, help="An image folder, for resnet18.")
    parser.add_argument("--avx2", action="store_true", help="Hold all contenders to AVX2.")
    ARGS = parser.parse_args()
    ARGS.data_dir, ARGS.cifar = (
        ARGS.data_dir.expanduser().absolute(),
        ARGS.cifar and ARGS.cifar.absolute(),
    )
    chosen = [run for run in RUNS if any(part in run.name for part in ARGS.only)]
    os.environ |= AVX2 if ARGS.avx2 else {}
    table([run for run in chosen if ARGS.cifar or run.workload != "cifar"])
