"""The flower engine: runs Flower's simulation on a private SuperLink, again if it dies."""

import importlib.util
import json
import os
import time
from functools import partial
from pathlib import Path
from subprocess import Popen

import psutil
import torch
from cloudpickle import dumps

from fedbloom import errors, handover
from fedbloom.engines import bundle, cluster, machine, superlink
from fedbloom.engines.guard import guarded
from fedbloom.errors import EngineError, SettingsError, explained
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Listener
from fedbloom.settings import Settings

RESTARTS = 3


def check_installed() -> None:
    if not importlib.util.find_spec("ray"):
        raise SettingsError("Flower's engine needs Ray. Install it, or use --engine local.")


def run(
    folder: RunFolder, experiment: Experiment, listener: Listener, ray_address: str, most: int
) -> None:
    objects = experiment.settings.objects
    if ray_address and objects:
        raise SettingsError("A cluster cannot be sent objects: give them as 'module:attr'.")
    available = cluster.check(ray_address, folder.path) if ray_address else None
    advice = "Put it in a module, and give it as 'module:attr'."
    with explained(SettingsError, "An object cannot be sent to Flower's workers", advice):
        things = dumps({"folder": folder, "objects": objects, "rule": experiment.method.rule})
    resources = _resources(experiment.settings, available, most)
    attempt = partial(_attempt, things, folder, listener, resources, ray_address)
    for restart in range(1, RESTARTS + 1):
        try:
            return attempt()
        except EngineError as error:
            text = f"{error}\nRestarting the engine from the checkpoint ({restart} of {RESTARTS})."
            listener({"note": text})
            folder.log(text)
    return attempt()


def follow(scratch: Path, needed: list[Popen[bytes]], log: Path, listener: Listener) -> None:
    """Pass the ServerApp's events on until it ends, and raise what it raised."""
    server: list[int] = []
    with (scratch / "events").open("rb") as file:
        while True:
            running = all(p.poll() is None for p in needed) and all(map(psutil.pid_exists, server))
            while (line := file.readline()).endswith(b"\n"):
                event = json.loads(line)
                if "error" in event:
                    raise getattr(errors, event["kind"], errors.FedbloomError)(event["error"])
                server += [event["pid"]] if "pid" in event else []
                listener(event)
                if "summary" in event:
                    return
            file.seek(-len(line), os.SEEK_CUR)
            if not running:
                raise EngineError(f"Flower's engine stopped. {superlink.tail(log)}")
            time.sleep(0.05)


def _attempt(
    things: bytes, folder: RunFolder, tell: Listener, resources: str, address: str
) -> None:
    scratch, log = superlink.new_scratch(), folder.path / "engine.log"
    extra = handover.give(scratch, things)
    bundle.write_app(scratch / "app", {})
    closed = superlink.closed(scratch)
    with superlink.private(scratch, scratch / "superlink.log", extra, address, closed) as link:
        submitted = link.ask(["run", str(scratch / "app"), "--federation-config", resources])
        command = ["flwr-simulation", "--insecure", *link.claim(scratch, submitted)]
        with guarded(command, link.env, log) as simulation:
            follow(scratch, [link.process, simulation], log, tell)


def _resources(settings: Settings, cluster_has: dict[str, float] | None, most: int) -> str:
    """A node, and a worker, for each core or GPU that the cohort can keep busy."""
    gpu = settings.device == "cuda"  # one with a number is shared by all workers, without Ray
    has = cluster_has or {"CPU": machine.cores(), "GPU": torch.cuda.device_count() if gpu else 0}
    cohort = round(max(settings.fraction_train, settings.fraction_evaluate) * settings.num_clients)
    room = int(has.get("GPU", 0) if gpu else has["CPU"] // settings.threads)
    workers = max(1, min(room, cohort, most or room))
    config = {
        "num-supernodes": settings.nodes(workers),
        "client-resources-num-cpus": settings.threads if cluster_has else 1,
        "client-resources-num-gpus": float(gpu),
    }
    if not cluster_has:
        config["init-args-num-cpus"] = workers
    return " ".join(f"{name}={value}" for name, value in config.items())
