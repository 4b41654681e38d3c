"""A SuperLink of one's own: on loopback, without telemetry, and gone afterwards.

Flower's own local SuperLink stays as a daemon, and gives every later run the directory and
environment of the first. To run a `flwr` command against a private one:

    python -m fedbloom.engines.superlink flwr run . --stream
"""

import json
import os
import secrets
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fedbloom import flower_private, handover
from fedbloom.engines.guard import guarded
from fedbloom.errors import EngineError

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def environment(flower_home: Path) -> dict[str, str]:
    """The caller's, for Flower's programs, which find each other on the PATH."""
    scripts = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    direct = ",".join(
        filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"])
    )
    own = {"FLWR_HOME": str(flower_home), "PATH": os.pathsep.join(scripts), "PYTHONUTF8": "1"}
    own["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(str(Path(p).absolute()) for p in sys.path))
    return {**os.environ, **QUIET, **own, "no_proxy": direct}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for_port(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise EngineError(f"Nothing came to listen on port {port}. {tail(log)}")


def tail(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return "\n".join([f"The end of {log}:", *lines[-8:]])


def connect(flower_home: Path, **connection: object) -> None:
    """Make this the connection that `flwr` commands use under that home."""
    flower_home.mkdir(parents=True, exist_ok=True)
    config = {"superlink": {"default": "fedbloom", "fedbloom": connection}}
    (flower_home / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")


def new_scratch() -> Path:
    # Ray's sockets go under it, and a socket's path must be short.
    return Path(tempfile.mkdtemp(prefix="fb", dir="/tmp" if os.name == "posix" else None))


@dataclass(frozen=True)
class SuperLink:
    env: dict[str, str]  # under which `flwr` talks to it
    process: subprocess.Popen[bytes]
    port: int

    def ask(self, arguments: list[str]) -> Any:
        """What a `flwr` command answers."""
        command = ["flwr", *arguments, "--format", "json"]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)
        with suppress(ValueError):
            if (told := json.loads(done.stdout)).get("success"):
                return told
        raise EngineError(f"`flwr {' '.join(arguments)}` failed: {done.stdout}{done.stderr}")

    def claim(self, scratch: Path, run: Mapping[str, Any], trust: bytes | None = None) -> list[str]:
        """The options with which Flower's program executes a run that was submitted to it.

        The token goes in a file, as every user of the machine can read a command line.
        """
        os.environ["no_proxy"] = self.env["no_proxy"]  # for this process's own requests
        tasks = flower_private.Tasks(self.port, (scratch / "secret").read_bytes(), trust)
        (token := scratch / "token").write_text(tasks.server_token(int(run["run-id"])))
        return [f"--token-file={token}", f"--runtime-api-address=127.0.0.1:{self.port}"]


def closed(scratch: Path) -> list[str]:
    """Options under which a SuperLink starts only what we `claim`, and no other user's run."""
    (secret := scratch / "secret").write_bytes(secrets.token_bytes(32))
    return ["--isolation=process", f"--superexec-auth-secret-file={secret}"]


@contextmanager
def started(
    scratch: Path, log: Path, env: dict[str, str], port: int, options: Sequence[str]
) -> Iterator[SuperLink]:
    """It removes `scratch` when it ends."""
    command = ["flower-superlink", "--host", "127.0.0.1", "--port", str(port), *options]
    with guarded(command, env, log, str(scratch)) as process:
        wait_for_port(port, process, log)
        yield SuperLink(env, process, port)


def private(
    scratch: Path,
    log: Path,
    extra: Mapping[str, str],
    ray_address: str = "",
    options: Sequence[str] = (),
) -> AbstractContextManager[SuperLink]:
    """A SuperLink for simulations."""
    port = free_port()
    connect(scratch / "flwr", address=f"127.0.0.1:{port}", insecure=True)
    # Without this file in its home, Ray asks the cloud metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = environment(scratch / "flwr") | {
        "USERPROFILE" if os.name == "nt" else "HOME": str(scratch),
        handover.HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": ray_address or "local",  # never a cluster that happens to be running
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray hides the GPUs that it does not manage
        **extra,
    }
    if not ray_address:  # with the first of these Ray takes 127.0.0.1 as its address, on Linux too
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(scratch)}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return started(scratch, log, env, port, ["--insecure", "--simulation", *options])


if __name__ == "__main__":
    folder = new_scratch()
    with private(folder, folder / "superlink.log", {}) as link:
        sys.exit(subprocess.call(sys.argv[1:], env=link.env))
