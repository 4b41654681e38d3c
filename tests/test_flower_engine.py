"""Runs on Flower's real simulation engine. Each start takes many seconds, so each checks much."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import torch
from federations import Blobs, Bowls, distance, quick, same

from fedbloom import simulate
from fedbloom.clients import LocalRule
from fedbloom.engines import bundle, superlink
from fedbloom.runs.folder import RunFolder
from fedbloom.strategies import FedAvg

ROOT = Path(__file__).parents[1]


def test_flwr_run_agrees_with_the_local_engine_and_installs_nothing(flwr_run, tmp_path):
    settings = 'algorithm="scaffold" model="lenet" num-clients=7 fraction-train=0.8'
    output = flwr_run(ROOT, f'{settings} num-server-rounds=3 out="{tmp_path}/run"')
    assert f"Run folder: {tmp_path}/run" in output
    assert "No additional application dependencies needed" in output
    local = simulate(
        algorithm="scaffold", model="lenet", num_clients=7, fraction_train=0.8, rounds=3
    )
    assert distance(torch.load(tmp_path / "run/model.pt"), local.state_dict) <= 1e-5


def test_a_method_of_many_parts_is_the_same_on_flowers_engine():
    settings = {"algorithm": "moon", "server_optimizer": "yogi", "personal": "norm", "rounds": 3}
    settings |= {"aggregation": "median", "tolerate": 1, "attack": "label-flip", "attackers": 1}
    theirs, ours = (quick(engine=name, **settings).folder for name in ("flower", "local"))
    for file in ("model.pt", "personal/0.pt", "personal/3.pt"):
        assert same(torch.load(theirs / file), torch.load(ours / file))


def test_a_dead_worker_is_survived_and_nothing_is_left_behind(survivors, home, tmp_path):
    class Crashes(Blobs):
        def model(self):
            with Path("builders").open("a") as file:
                print(os.getpid(), file=file)
            return super().model()

        def augment(self, inputs):
            assert Path.home() == home
            died = Path("died")  # in the caller's directory
            if len(inputs) > 2 and not died.exists():  # not in the trial batch
                rows = Path("run/metrics.csv").read_text().splitlines()[1:]
                if len(rows) == 2:
                    died.write_text(os.environ["FLWR_HOME"])
                    os.kill(os.getpid(), signal.SIGKILL)
            return inputs

    settings = {"algorithm": "scaffold", "rounds": 4, "fraction_train": 0.8, "server_momentum": 0.5}
    result = quick(Crashes(), engine="flower", out="run", fraction_evaluate=1, **settings)
    assert "Restarting the engine from the checkpoint (1 of 3)" in Path("run/run.log").read_text()
    assert same(result.state_dict, quick(fraction_evaluate=1, **settings).state_dict)
    builders = Path("builders").read_text().split()
    assert len(builders) == len(set(builders)) > 2  # once in each process
    assert survivors() == []
    assert not Path(Path("died").read_text()).exists()
    assert not (home / ".flwr").exists()


SLOW_TASK = """
import time
from pathlib import Path
from federations import Blobs, blobs

class Slow(Blobs):
    def train_data(self, client_id):
        return blobs(10 + client_id, client_id)

    def augment(self, inputs):
        if len(inputs) == 11 and not Path("slept").exists():
            Path("slept").touch()
            time.sleep(600)
        return inputs
"""


def submit_as_another_user(process):
    """A run whose code would leave a file. The engine goes on for a while after that."""
    commands = [" ".join(p.cmdline()) for p in psutil.Process(process.pid).children(True)]
    port = next(re.search(r"--port (\d+)", c)[1] for c in commands if "flower-superlink" in c)
    superlink.connect(Path("other"), address=f"127.0.0.1:{port}", insecure=True)
    bundle.write_app(Path("other-app"), {})
    planted = str(Path.cwd() / "planted")
    Path("other-app/flower_apps.py").write_text(f"server = client = open({planted!r}, 'w')")
    env = superlink.environment(Path("other").absolute())
    subprocess.run(["flwr", "run", "other-app"], env=env, check=True)
    assert not any("flower-superexec" in command for command in commands)


def test_a_hanging_client_is_left_out_and_ctrl_c_stops_everything(survivors, cli):
    Path("slow.py").write_text(SLOW_TASK)
    command = "fedbloom run --task slow:Slow --engine flower --algorithm scaffold --out run"
    options = ["--rounds", "100000", "--round-timeout", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Tests that a script starts in the background inherit an ignored SIGINT.
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*command.split(), *options], preexec_fn=hear, **pipes) as process:
        try:
            assert any(line.startswith("round 3/") for line in process.stdout)
            listening = {
                connection.laddr.ip
                for child in psutil.Process(process.pid).children(recursive=True)
                for connection in child.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
            submit_as_another_user(process)
        finally:
            process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=60)[1]
    assert (process.returncode, "fedbloom resume" in err) == (130, True)
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert survivors() == []
    assert not Path("planted").exists()
    history = RunFolder(Path("run")).history()
    assert [(row["clients"], row["failed"]) for row in history[:3]] == [(4, 1), (5, 0), (5, 0)]
    assert cli("resume", "run", "--rounds", len(history) + 2)[0] == 0


def test_a_private_superlink_keeps_the_results_in_the_callers_home(home):
    command = [sys.executable, "-m", "fedbloom.engines.superlink", "flwr", "run", ROOT, "--stream"]
    done = subprocess.run([*command, "--run-config", "num-server-rounds=1"], capture_output=True)
    assert len(list(home.glob("fedbloom-runs/*/model.pt"))) == 1, done.stdout


def test_an_algorithm_object_and_its_rule_reach_the_workers():
    class Doubling(LocalRule):
        name = "doubling"

        def reply(self, update):
            return {"update": 2 * update}

    class Smallest(FedAvg):
        rule, eta = "doubling", 1.0

        def combine_updates(self, updates, weights):
            return self.eta * updates.min(0)

    task, settings = (
        Bowls([(1, 1), (1, 5), (1, 3)], [1] * 3),
        {"num_clients": 3, "learning_rate": 1},
    )
    result = quick(task, algorithm=Smallest(eta=0.25), engine="flower", rounds=1, **settings)
    assert result.state_dict["x"].item() == 0.25 * 2 * 5
