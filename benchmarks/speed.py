"""Seconds a round, for fedbloom and its peers side by side. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from fedbloom import simulate
from fedbloom.config import read_toml
from fedbloom.engines import superlink
from fedbloom.experiment import Experiment
from fedbloom.settings import Settings

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"


def share_problem(settings, folder):
    loaded = Experiment(Settings.parse(settings)).workload
    (folder / "settings.json").write_text(json.dumps(loaded.settings.values()))
    (folder / "members.json").write_text(json.dumps([m.tolist() for m in loaded.task.members]))
    torch.save(loaded.model.state_dict(), folder / "initial.pt")


def peer(folder, command, env=os.environ):
    result = folder / "result.json"
    result.unlink(missing_ok=True)
    done = subprocess.run(command, env={**env, "BENCHMARK": str(folder)}, capture_output=True)
    if not result.exists():
        sys.exit(f"{command} failed:\n{(done.stdout + done.stderr).decode()[-3000:]}")
    return json.loads(result.read_text())


def flower(folder, resources):
    scratch = superlink.new_scratch()
    with superlink.private(scratch, scratch / "log", {"BENCHMARK": str(folder)}) as link:
        return peer(
            folder, ["flwr", "run", PEERS, "--stream", "--federation-config", resources], link.env
        )


def ours(folder, settings, **changes):
    out = tempfile.mkdtemp(dir=folder)
    history = simulate(**settings, **changes, out=out, progress=False).history
    seconds = [row["seconds"] for row in history]
    # A run always evaluates its last round, which the peers' clocks leave out.
    counted = seconds if settings.get("evaluate-every", 1) else seconds[:-1]
    return {"seconds": counted, "accuracy": history[-1]["accuracy"]}


def contenders(name, settings, folder):
    nodes, pfl = f"num-supernodes={settings['num-clients']}", PEERS / "pfl_research.py"
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={os.cpu_count()}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={superlink.free_port()}"]
    found = {
        "Flower, one CPU a client": partial(flower, folder, f"{nodes} client-resources-num-cpus=1"),
        "Flower, default resources": partial(flower, folder, nodes),
        "Plain PyTorch loop": partial(peer, folder, [sys.executable, PEERS / "plain_loop.py"]),
        "pfl-research, one process": partial(peer, folder, [sys.executable, pfl]),
        "pfl-research, torchrun": partial(peer, folder, [sys.executable, *torchrun, pfl]),
        "fedbloom, local": partial(ours, folder, settings),
        "fedbloom, flower": partial(ours, folder, settings, engine="flower"),
    }
    for algorithm in ("fedprox", "scaffold", "fednova") if name == "silo" else ():
        found[f"fedbloom, flower, {algorithm}"] = partial(
            found["fedbloom, flower"], algorithm=algorithm
        )
    return found


def measure(name, data_dir, only):
    settings = read_toml(HERE / "workloads" / f"{name}.toml") | {"data-dir": str(data_dir)}
    times = {}
    print(f"\n| {name} | Seconds a round | Accuracy |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        share_problem(settings, Path(folder))
        for label, run in contenders(name, settings, Path(folder)).items():
            if any(part in label for part in only):
                result = run()
                times[label] = statistics.median(result["seconds"][1:])
                print(f"| {label} | {times[label]:.3g} | {result['accuracy']:.1%} |", flush=True)
    print()
    for engine in {"fedbloom, local", "fedbloom, flower"} & times.keys():
        for other in ("Flower", "pfl"):
            if best := min((t for label, t in times.items() if label.startswith(other)), default=0):
                print(f"{engine}: {best / times[engine]:.2f}x as fast as {other} at its best")
    for label in (label for label in times if label.startswith("fedbloom, flower, ")):
        print(f"{label}: {times[label] / times['fedbloom, flower']:.2f}x FedAvg's time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["silo", "device"])
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/fedbloom"))
    parser.add_argument("--only", nargs="+", default=[""], help="Parts of the contenders' names.")
    args = parser.parse_args()
    for name in args.workloads:
        measure(name, args.data_dir.expanduser().absolute(), args.only)
