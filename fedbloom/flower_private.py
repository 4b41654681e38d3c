"""Every name that fedbloom takes from outside Flower's public API. A test holds that.

No message can be made until `TaskIdentity` is set, a Grid must have a `Run`, and only a Grid gives
a message its id. To run our own app in place of a bundle, we claim Flower's tasks as its own
executor does. As a program, this starts one of Flower's:

    python -m fedbloom.flower_private supernode|serverapp ARGUMENTS...
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from types import SimpleNamespace
from typing import Any

import httpx
from flwr.app import Context, Message
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

SERVER = 1  # the node id of Flower's SuperLink


def begin_run() -> Run:
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, SERVER
    return Run.create_empty(1)


def set_id(message: Message, message_id: str) -> None:
    vars(message.metadata)["_message_id"] = message_id


class _Pause:
    """Waits briefly at first, and longer the longer the same thing has been waited for."""

    def __init__(self) -> None:
        self._longest, self._since = 0.0, 0.0

    def __call__(self, longest: float) -> None:
        if longest != self._longest:
            self._longest, self._since = longest, time.monotonic()
        time.sleep(min(longest, 0.02 + (time.monotonic() - self._since) / 10))


def _ask_again_sooner() -> None:
    """A message is often seen before its arrays have come, and Flower then waits a second."""
    from flwr.supercore.inflatable import inflatable_utils as objects

    for pull in (objects.pull_objects, objects.pull_and_inflate_object_from_tree):
        (pull.__kwdefaults__ or {})["initial_backoff"] = 0.02


class Tasks:
    """Those of a SuperNode or a SuperLink on loopback, which runs none by itself."""

    def __init__(self, port: int, secret: bytes, trust: bytes | None = None) -> None:
        from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor

        self._port, self._trust = port, trust
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        self._executor = self._client(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
        )

    def server_token(self, run_id: int) -> str:
        """For that run's ServerApp or simulation. Any other that was submitted never starts."""
        while True:
            claimed = self._claim("flwr-serverapp", "flwr-simulation")
            if not claimed.token or claimed.task.run_id == run_id:
                return str(claimed.token)

    def serve(self, app: Callable[[Message, Context], Message], going: Callable[[], bool]) -> None:
        """Answers a SuperNode's messages with `app`. The bundle that comes with each is dropped."""
        _ask_again_sooner()
        pause = _Pause()
        while going():
            try:
                token = self._claim("flwr-clientapp").token
            except httpx.TransportError:  # it is starting, or has just ended
                token = ""
            if not token:
                pause(0.2)
                continue
            try:
                self._answer(token, app)
            except (httpx.HTTPError, RuntimeError):
                return  # the SuperNode would wait for that reply for ever
            pause = _Pause()

    def _answer(self, token: str, app: Callable[[Message, Context], Message]) -> None:
        from flwr.proto.runtime_pb2 import SendTaskHeartbeatRequest
        from flwr.supercore.heartbeat import HeartbeatSender
        from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
        from flwr.supernode.runtime import run_clientapp as runtime

        def beat() -> bool:
            with suppress(httpx.HTTPError):
                client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
            return True

        with closing(client := self._client(RuntimeTokenHttpInterceptor(token))):
            (heart := HeartbeatSender(beat)).start()
            try:
                message, context, _, _ = runtime.pull_task_input(client)
                runtime.push_message(client, app(message, context), context)
                runtime.push_task_output(client, context, "completed", "")
            finally:
                heart.stop()

    def _claim(self, *kinds: str) -> Any:
        from flwr.proto.runtime_pb2 import AcquireTaskRequest

        return self._executor.AcquireTask(AcquireTaskRequest(supported_task_types=kinds))

    def _client(self, interceptor: Any) -> Any:
        from flwr.supercore.runtime import RuntimeHttpClient

        address = f"127.0.0.1:{self._port}"
        return RuntimeHttpClient.from_server_address(
            address, not self._trust, self._trust, [interceptor]
        )


def _supernode() -> None:
    """Flower's sleeps 3 s between two looks for a message, and a masked round has five."""
    from flwr.supernode import start_client_internal
    from flwr.supernode.cli.flower_supernode import flower_supernode

    vars(start_client_internal)["time"] = SimpleNamespace(**vars(time) | {"sleep": _Pause()})
    flower_supernode()


def _serverapp() -> None:
    from flwr.superlink.cli.flwr_serverapp import flwr_serverapp

    flwr_serverapp()


if __name__ == "__main__":
    _ask_again_sooner()
    {"supernode": _supernode, "serverapp": _serverapp}[sys.argv.pop(1)]()
