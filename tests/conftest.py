import contextlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import site_tables

from fedbloom.cli.main import main
from fedbloom.engines.guard import guarded
from fedbloom.engines.superlink import free_port, new_scratch, wait_for_port

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_OFFLINE": "1",
    "LOKY_MAX_CPU_COUNT": "1",  # tests run side by side, so only those that ask get workers
    "NUMBA_CACHE_DIR": str(Path(__file__).parents[1] / ".pytest_cache/kernels"),
}
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # DataParallel and Trainer would take a GPU
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A throw-away HOME. The file keeps Ray from asking the cloud metadata addresses."""
    path = tmp_path_factory.mktemp("home")
    (path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return path


@pytest.fixture(autouse=True)
def isolated(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def doubles():
    """In float64 a result can be held against its twin's to ten digits."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def superlink(home):
    """The environment of a local SuperLink that installs dependencies, as Flower's does at first.

    uv is kept offline, so an app that wants anything downloaded fails.
    """
    env = os.environ | {
        "HOME": str(home),
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "FLWR_HOME": str(home / "shared-flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "UV_OFFLINE": "1",
        "RAY_ADDRESS": "local",
        "RAY_TMPDIR": (scratch := str(new_scratch())),
    }
    del env["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"]
    port = env["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"]
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    log = home / "superlink.log"
    # Flower's daemon keeps the directory of the first command, which may be another app's.
    (home / "task.py").write_text("raise ImportError('this is the task of another app')\n")
    with contextlib.chdir(home), contextlib.ExitStack() as stack:
        process = stack.enter_context(guarded([*command, "--port", port], env, log, scratch))
        running = stack.pop_all()
    with running:
        wait_for_port(int(port), process, log)
        yield env


@pytest.fixture
def flwr_run(superlink):
    def run(app, config=""):
        command = ["flwr", "run", str(app), "--stream", *(["--run-config", config] * bool(config))]
        done = subprocess.run(command, env=superlink, capture_output=True, text=True, timeout=180)
        return done.stdout + done.stderr

    return run


@pytest.fixture
def cli(capsys):
    """Run the command in this process: (exit status, standard output, standard error)."""

    def run(*args):
        try:
            main([str(arg) for arg in args])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def init(cli):
    """Writes a kit into ./kit."""

    def make(*options, sites=None):
        command = ["deploy", "init", "kit", "--host", "fl.example.org", "--rounds", 3, *options]
        status, _, err = cli(*command, "--sites", sites or site_tables())
        assert (status, err) == (0, "")

    return make


@pytest.fixture
def survivors(tmp_path):
    """Lists the other living processes that work in this test's directory."""

    def find():
        found = psutil.process_iter(["cwd", "cmdline"])
        return [p.info for p in found if p.info["cwd"] == str(tmp_path) and p.pid != os.getpid()]

    return find
