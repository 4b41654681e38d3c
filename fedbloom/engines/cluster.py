"""Checks that every machine of a Ray cluster can run a prepared folder.

    python -m fedbloom.engines.cluster ADDRESS FOLDER

It is a process of its own, so that the caller's stays free of Ray.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from fedbloom import __version__
from fedbloom.engines import superlink
from fedbloom.errors import SettingsError, explained


def check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    with explained(SettingsError, f"ray-address: no Ray head at {address!r}, as HOST:PORT"):
        socket.create_connection((host, int(port)), timeout=10).close()


def check(address: str, folder: Path) -> dict[str, float]:
    """Returns the cluster's resources, or raises what its machines lack."""
    command = [sys.executable, "-m", __name__, address, str(folder)]
    env = superlink.environment(folder)
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SettingsError(f"Cannot use the cluster at {address}: {done.stderr.strip()[-500:]}")
    found = json.loads(done.stdout.splitlines()[-1])
    if found["faults"]:
        raise SettingsError("\n  ".join(["The cluster cannot run this:", *found["faults"]]))
    return dict(found["resources"])


def fingerprint(folder: Path) -> list[int]:
    """Of the data and the model as this machine has them."""
    from fedbloom.experiment import Experiment
    from fedbloom.runs.folder import RunFolder
    from fedbloom.settings import DOWNLOADED

    settings = RunFolder(folder).settings()
    if settings.dataset in DOWNLOADED and not Path(settings.data_dir).is_dir():
        raise SettingsError(f"it lacks the data in {settings.data_dir}")
    loaded = Experiment.of_run(settings, folder).workload
    return [loaded.model_checksum(), *([] if settings.task else [loaded.survey.checksum])]


def _main(address: str, folder: str) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    expected, version = fingerprint(Path(folder)), __version__
    token = Path(folder, "checkpoint", f"probe-{os.urandom(8).hex()}")
    probe = str(token)

    def inspect() -> str:  # sent by value: the machine may have no fedbloom
        try:
            import fedbloom.engines.cluster as theirs

            if theirs.__version__ != version:  # type: ignore[attr-defined]
                return f"it has fedbloom {theirs.__version__}, not {version}"  # type: ignore[attr-defined]
            if not os.access(probe, os.W_OK):
                return f"it cannot write to {folder}, which must be on shared storage"
            alike = theirs.fingerprint(Path(folder)) == expected
            return "" if alike else "its data or model differs"
        except Exception as error:  # noqa: BLE001
            return str(error)

    # Flower gives its workers the same path.
    ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
    nodes: list[Any] = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
    token.touch()
    try:
        task = ray.remote(num_cpus=0)(inspect)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = ray.get(
            [task.options(scheduling_strategy=p).remote() for p in places], timeout=600
        )
    finally:
        token.unlink()
    faults = [f"{n['NodeName']}: {fault}" for n, fault in zip(nodes, answers, strict=True) if fault]
    print(json.dumps({"faults": faults, "resources": ray.cluster_resources()}))  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    _main(*sys.argv[1:])
