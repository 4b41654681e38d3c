"""The local engine: a `Grid` that calls a ClientApp in this process."""

import copy
import itertools
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedbloom.flower_private import SERVER, Run, begin_run, set_id


class LocalGrid(Grid):
    """A message is handled when its reply is pulled. A ClientApp's exception reaches the caller."""

    def __init__(self, app: ClientApp, nodes: int, run_config: UserConfig | None = None) -> None:
        self.app, self._run = app, begin_run()
        self.contexts: dict[int, Context] = {}
        for i, node in enumerate(range(SERVER + 1, SERVER + 1 + nodes)):
            config: UserConfig = {"partition-id": i, "num-partitions": nodes}
            self.contexts[node] = Context(1, node, config, RecordDict(), run_config or {})
        self._ids = itertools.count()
        self._waiting: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            set_id(message, ids[-1])
            # Mods change content in place. The arrays are bytes, which a deep copy shares.
            self._waiting[ids[-1]] = copy.deepcopy(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        messages = [self._waiting.pop(i) for i in message_ids if i in self._waiting]
        return [self.app(m, self.contexts[m.metadata.dst_node_id]) for m in messages]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))
