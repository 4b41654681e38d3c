"""A generated kit with the real proxy, SuperLink and three SuperNodes, on loopback."""

import contextlib
import http.client
import os
import shutil
import ssl
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from federations import distance
from samples import POOLED, site_tables

from fedbloom import simulate
from fedbloom.engines import bundle, superlink
from fedbloom.engines.guard import guarded
from fedbloom.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(
    not shutil.which("caddy") and not os.environ.get("CI"), reason="needs Caddy"
)


@pytest.fixture
def start():
    started = []

    def run(name):
        command = ["fedbloom", "deploy", "start", f"kit/{name}"]
        with Path(f"{name}.out").open("a") as out:
            started.append(subprocess.Popen(command, stdout=out, stderr=subprocess.STDOUT))
        return started[-1]

    yield run
    for process in started:
        kill(process)


def kill(process):
    """As a power cut would."""
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def wait_for(text, server):
    deadline = time.monotonic() + 300
    while text not in (said := Path("server.out").read_text()):
        assert server.poll() is None, said
        assert time.monotonic() < deadline, said
        time.sleep(0.1)


def status(port, path):
    trust = ssl.create_default_context(cafile="kit/north/ca.crt")
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=trust)) as link:
        link.request("POST", path, b"", {"Content-Type": "application/protobuf"})
        return link.getresponse().status


def assert_only_sites_get_in(port, cli):
    assert status(port, "/v1/fleet/pull-messages") == 401  # it reached Flower, unsigned
    for path in [
        "/v1/control/start-run",
        "/v1/runtime/pull-messages",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/register-node",
    ]:
        assert status(port, path) == 403

    trust = {"root-certificates": str(Path("kit/north/ca.crt").absolute())}
    superlink.connect(Path("outsider"), address=f"127.0.0.1:{port}", **trust)
    bundle.write_app(Path("other-app"), {})
    options = {
        "env": superlink.environment(Path("outsider").absolute()),
        "text": True,
        "timeout": 120,
    }
    submitted = subprocess.run(["flwr", "run", "other-app"], capture_output=True, **options)
    assert submitted.returncode != 0
    assert "Successfully started" not in submitted.stdout

    shutil.copytree("kit/north", "stranger", ignore=shutil.ignore_patterns("node.key", "state"))
    cli("deploy", "key", "stranger")
    assert "The server refuses this key" in cli("deploy", "check", "stranger")[1]
    node = [
        "flower-supernode",
        "--superlink",
        f"127.0.0.1:{port}",
        "--port",
        str(superlink.free_port()),
    ]
    node += [
        "--root-certificates",
        "stranger/ca.crt",
        "--auth-supernode-private-key",
        "stranger/node.key",
    ]
    with guarded(node, options["env"], Path("stranger.log")) as refused:
        assert refused.wait(120) != 0
    assert "Failed to activate SuperNode" in Path("stranger.log").read_text()


def test_three_sites_train_like_their_simulation_through_a_power_cut(cli, start):
    port, where = superlink.free_port(), ["--host", "127.0.0.1", "--sites", site_tables()]
    settings = ["--algorithm", "scaffold", "--rounds", 2, "--quorum", 1]
    assert cli("deploy", "init", "kit", "--port", port, *where, *settings)[0] == 0
    server, south, _ = start("server"), start("south"), start("north")
    wait_for("Waiting for", server)
    assert cli("deploy", "check", "kit/south")[0] == 0
    assert_only_sites_get_in(port, cli)

    start("west")
    wait_for("round 1/2", server)
    kill(server)
    kill(south)
    start("south")
    assert start("server").wait(300) == 0, Path("server.out").read_text()

    assert "from round 1" in Path("server.out").read_text()
    history = RunFolder(Path("kit/server/run")).history()
    assert [row["clients"] for row in history] == [3, 3]
    simulated = simulate(algorithm="scaffold", rounds=2, fraction_evaluate=1, **POOLED)
    assert distance(torch.load("kit/server/run/model.pt"), simulated.state_dict) < 1e-5
    assert history[-1]["client-macro-f1"] == simulated.history[-1]["client-macro-f1"]
