"""A generated kit with the real proxy, SuperLink and three SuperNodes, on loopback."""

import contextlib
import http.client
import os
import re
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from federations import distance
from kits import edit
from samples import hospitals

from fedbloom import flower_private, predict, simulate
from fedbloom.deploy import proxy
from fedbloom.engines import bundle, superlink
from fedbloom.engines.guard import guarded
from fedbloom.runs.folder import RunFolder

pytestmark = pytest.mark.skipif(
    not shutil.which("caddy") and not os.environ.get("CI"), reason="needs Caddy"
)


@pytest.fixture
def start():
    started = []

    def run(name, *options, program=("fedbloom",), **env):
        command = [*program, "deploy", "start", f"kit/{name}", *options]
        with Path(f"{name}.out").open("w") as out:
            streams = {"stdout": out, "stderr": subprocess.STDOUT}
            started.append(subprocess.Popen(command, env=os.environ | env, **streams))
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


def status(port, path, body=b""):
    trust = ssl.create_default_context(cafile="kit/north/ca.crt")
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=trust)) as link:
        link.request("POST", path, body, {"Content-Type": "application/protobuf"})
        return link.getresponse().status


def assert_only_sites_get_in(port, cli):
    assert status(port, "/v1/fleet/pull-messages") == 401  # it reached Flower, unsigned
    with contextlib.suppress(ConnectionError, ssl.SSLError):  # it may not wait for the rest
        assert status(port, "/v1/fleet/push-object", bytes(proxy.MAX_REQUEST + 1)) == 413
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


def assert_local_users_run_nothing(site, server):
    """Neither through a site's API on loopback, nor by submitting a run at the server."""
    ports = {}
    for name, parent in (("supernode", site), ("superlink", server)):
        commands = [" ".join(p.cmdline()) for p in psutil.Process(parent.pid).children(True)]
        ports[name] = next(re.search(r"--port[= ](\d+)", c)[1] for c in commands if name in c)
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        flower_private.Tasks(int(ports["supernode"]), b"a guess").server_token(1)
    trust = {"root-certificates": str(Path("kit/north/ca.crt").absolute())}
    superlink.connect(Path("local"), address=f"127.0.0.1:{ports['superlink']}", **trust)
    bundle.write_app(Path("local-app"), {})
    planted = str(Path.cwd() / "planted")
    Path("local-app/flower_apps.py").write_text(f"server = client = open({planted!r}, 'w')")
    env = superlink.environment(Path("local").absolute())
    subprocess.run(["flwr", "run", "local-app"], env=env, check=True)


class Tunnel(socketserver.StreamRequestHandler):
    """A hospital's web proxy, which leads only to this machine."""

    def handle(self):
        port = int(self.rfile.readline().split()[1].rpartition(b":")[2])
        while self.rfile.readline().strip():
            pass
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)
                self.server.carried += len(data)


@pytest.fixture
def tunnel():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.carried = True, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_hospitals_train_like_their_simulation_through_a_power_cut(cli, start, tunnel):
    port, where = superlink.free_port(), ["--host", "localhost", "--sites", hospitals()]
    settings = {"algorithm": "scaffold", "rounds": 4}
    options = [word for name, value in settings.items() for word in (f"--{name}", value)]
    assert cli("deploy", "init", "kit", "--port", port, *where, *options)[0] == 0
    edit("server/server.toml", listen="127.0.0.1")
    address = f"http://127.0.0.1:{tunnel.server_address[1]}"
    server, south = start("server"), start("south")
    start("north", https_proxy=address, no_proxy="", NO_PROXY="")
    wait_for("Waiting for west.", server)
    assert cli("deploy", "check", "kit/south")[0] == 0
    assert_only_sites_get_in(port, cli)
    assert_local_users_run_nothing(south, server)
    assert "north: online\n  south: online\n  west: offline" in cli("deploy", "status", "kit")[1]

    start("west")
    wait_for("round 2/4", server)
    kill(server)
    kill(south)
    assert re.search(r"not running.* [23] of 4 rounds", cli("deploy", "status", "kit")[1], re.S)
    wait_for("Waiting for south.", server := start("server"))  # though two would be a quorum
    start("south")
    assert server.wait(300) == 0, Path("server.out").read_text()

    history = RunFolder(Path("kit/server/run")).history()
    assert [row["clients"] for row in history] == [3] * 4
    simulated = simulate(dataset="hospitals", fraction_evaluate=1, test_fraction=0, **settings)
    assert distance(torch.load("kit/server/run/model.pt"), simulated.state_dict) < 1e-6
    assert history[-1]["client-auroc"] == pytest.approx(
        simulated.history[-1]["client-auroc"], abs=1e-4
    )
    assert re.search(r"round 4: trained on \d+ examples, masked", Path("west.out").read_text())
    (results,) = Path("kit/west/results").iterdir()
    here, there = (predict(run, "hospitals/west.xlsx") for run in (results, simulated.folder))
    assert here.labels == there.labels
    assert tunnel.carried > 4 * 8 * 40_000  # its masked vectors
    assert not Path("planted").exists()


CHEATING = """
import sys
from fedbloom.engines import bundle
bundle._APPS += "\\nimport sys\\nopen(%r, 'a').write(sys.argv[0] + chr(10))" % sys.argv.pop(1)
from fedbloom.cli.main import main
main()
"""
MODULE = """
import torch
open(__file__ + ".imported", "w").close()
def net(input_shape, num_classes):
    return torch.nn.Linear(*input_shape, num_classes)
"""


def test_sites_run_no_bundle_and_refuse_what_is_not_their_plan(cli, start):
    Path("mine.py").write_text(MODULE)
    where = ["--host", "127.0.0.1", "--port", superlink.free_port(), "--sites", hospitals()]
    assert cli("deploy", "init", "kit", *where, "--model", "mine:net", "--rounds", 1)[0] == 0
    Path("mine.py").unlink()
    names = ("north", "south", "west")

    def run(*options):
        program = sys.executable, "-c", CHEATING, str(Path.cwd() / "ran")
        return start("server", *options, program=program).wait(300), Path("server.out").read_text()

    # North's plan is as it was handed over. The other two would go along, but for their own terms.
    other = {"label_column": "Sex", "dp_clip_norm": 1.0, "dp_epsilon": 9.0, "fraction_evaluate": 0}
    Path("kit/server/mine.py").write_text(MODULE + "print('changed')")
    for name in ("south", "west"):
        edit(f"{name}/config.toml", **other)
        edit(f"{name}/trusted.toml", code={})
        shutil.copy("kit/server/mine.py", f"kit/{name}")
    edit("south/site.toml", dp_budget=1)
    edit("west/site.toml", min_examples=500)
    for name in names:
        start(name)
    status, said = run(*(f"--{k.replace('_', '-')}={v}" for k, v in other.items()))
    assert status == 1
    for told in (said, Path("north.out").read_text()):
        assert "label-column is 'Sex' where the plan has ''" in told
        assert "dp-clip-norm is 1.0 where the plan has 0.0" in told
        assert "the code of 'mine' has changed" in told
    assert "south: This site has a dp-budget" in said
    assert "west: This site trains on fewer patients than its min-examples, 500" in said
    assert not any(Path("kit", name, "mine.py.imported").exists() for name in names)

    for name in names:
        edit(f"{name}/site.toml", dp_budget=0, min_examples=10)
        edit(
            f"{name}/config.toml",
            label_column="",
            dp_clip_norm=0,
            dp_epsilon=0,
            fraction_evaluate=1,
        )
    assert "north: The run is not this site's plan: the code of 'mine' has changed." in run()[1]
    assert "put it in its folder" in cli("deploy", "approve", "kit/north", "--yes")[2]
    shutil.copy("kit/server/mine.py", "kit/north")
    assert cli("deploy", "approve", "kit/north", "--yes")[0] == 0
    status, said = run()
    assert status == 0, said
    assert Path("kit/north/mine.py.imported").exists()
    assert len(Path("ran").read_text().splitlines()) == 3  # once in each run, by the server itself
