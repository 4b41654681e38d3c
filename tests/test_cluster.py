"""Two Ray nodes on loopback."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from federations import quick, same

from fedbloom.engines.guard import guarded
from fedbloom.engines.superlink import free_port, new_scratch
from fedbloom.errors import SettingsError

PICKY = """
import os
from pathlib import Path
from federations import Blobs

class Noted(Blobs):
    def augment(self, inputs):
        Path(__file__).with_name("trained-on-" + os.environ.get("MACHINE", "caller")).touch()
        return inputs

class Picky(Blobs):
    def __init__(self):
        if os.environ.get("MACHINE") == "second":
            open("/absent/scans.csv")
"""


@pytest.fixture
def ray_address():
    port, scratch = free_port(), new_scratch()
    address, common = f"127.0.0.1:{port}", ["ray", "start", "--block", "--num-cpus", "1"]
    common += ["--node-ip-address", "127.0.0.1", "--object-store-memory", "100000000"]
    common += ["--min-worker-port", "0", "--max-worker-port", "0"]
    head = [
        "--head",
        "--port",
        str(port),
        "--include-dashboard",
        "false",
        "--temp-dir",
        str(scratch),
    ]
    with ExitStack() as stack:
        for name, options in (("head", head), ("second", ["--address", address])):
            log, env = Path(f"{name}.log"), os.environ | {"MACHINE": name, "PYTHONUNBUFFERED": "1"}
            node = stack.enter_context(
                guarded([*common, *options], env, log, str(scratch) * (name == "head"))
            )
            while "Ray runtime started" not in log.read_text():
                assert node.poll() is None, log.read_text()
                time.sleep(0.2)
        yield address


def test_a_cluster_is_checked_and_then_gives_the_local_model(ray_address):
    Path("on_cluster.py").write_text(PICKY)
    with pytest.raises(SettingsError, match=r"127\.0\.0\.1: .*No such file.*scans\.csv"):
        quick("on_cluster:Picky", ray_address=ray_address)
    result = quick("on_cluster:Noted", ray_address=ray_address, algorithm="scaffold", rounds=3)
    assert {"trained-on-head", "trained-on-second"} <= {path.name for path in Path().iterdir()}
    assert same(result.state_dict, quick(algorithm="scaffold", rounds=3).state_dict)


def test_an_address_without_a_cluster_is_refused_at_once():
    with pytest.raises(SettingsError, match="no Ray head"):
        quick(ray_address=f"127.0.0.1:{free_port()}")
