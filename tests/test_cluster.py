"""Two Ray nodes on loopback."""

import os
import sys
import time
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


# `ray start` joins no second node while Ray is held to loopback, so this uses Ray's test cluster.
CLUSTER = """
import os, sys, time
from ray.cluster_utils import Cluster

cluster, each = Cluster(), {"num_cpus": 1, "object_store_memory": 10**8}
os.environ["MACHINE"] = "head"
cluster.add_node(gcs_server_port=int(sys.argv[1]), include_dashboard=False, **each)
os.environ["MACHINE"] = "second"
cluster.add_node(**each)
print("both are up", flush=True)
time.sleep(900)
"""


@pytest.fixture
def ray_address():
    port, scratch, log = str(free_port()), str(new_scratch()), Path("cluster.log")
    env = os.environ | {"RAY_TMPDIR": scratch}  # or later Ray sessions would look for this cluster
    with guarded([sys.executable, "-c", CLUSTER, port], env, log, scratch) as cluster:
        while "both are up" not in log.read_text():
            assert cluster.poll() is None, log.read_text()
            time.sleep(0.2)
        yield f"127.0.0.1:{port}"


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
