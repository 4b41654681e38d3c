"""SCAFFOLD's c stays the weighted mean of the accepted c_i, whatever happens to the replies."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
from federations import (
    Bowls,
    bowl_clients,
    by_messages,
    followed,
    message_app,
    quick,
    strategy,
    without_times,
)
from flwr.app import Array, ArrayRecord, Error, Message
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from fedbloom.clients.state import ContextStore, DiskStore
from fedbloom.engines.local import LocalGrid
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.server.nodes import Nodes

BOWLS, COUNTS = [(1, 0), (3, 4), (2, -1), (1, 6), (2, 2), (1, -3)], [3, 1, 2, 2, 5, 1]
OPTIMUM = np.average([b for _, b in BOWLS], weights=np.multiply([a for a, _ in BOWLS], COUNTS))
ROUNDS, LAST_WIPE = 160, 40


def corrupt(reply, rng):
    record = reply.content.array_records["arrays"]
    if record:
        name = rng.choice(list(record))
        record[name] = Array([np.array([np.nan]), np.zeros(7), np.array(["x"])][rng.integers(3)])
    return reply


class Accepted:
    """Each client's c_i, read from its store just after the server has accepted it."""

    def __init__(self):
        self.known = {}

    def weighted_sum(self, versions, stores, weights):
        for client, version in versions.items():
            if (client, version) not in self.known:
                self.known[client, version] = stores(client).load(version)["control"].item()
        return sum(weights(c) * self.known[c, version] for c, version in versions.items())


@pytest.mark.parametrize("seed", range(4))
def test_in_a_users_own_app(seed):
    rng, server, accepted = np.random.default_rng(seed), strategy("scaffold"), Accepted()

    class Unreliable(LocalGrid):
        delayed = ()

        def send_and_receive(self, messages, *, timeout=None):
            if not messages:
                return []
            replies, self.delayed = list(self.delayed), []
            for reply in super().send_and_receive(messages):
                fate = rng.choice(["drop", "delay", "double", "corrupt", "error", *["ok"] * 10])
                self.delayed += [reply] * (fate == "delay")
                replies += {"ok": [reply], "double": [reply, copy.deepcopy(reply)]}.get(fate, [])
                replies += [corrupt(reply, rng)] if fate == "corrupt" else []
                if fate == "error":
                    replies.append(Message(error=Error(0, "gone"), metadata=reply.metadata))
            return [replies[i] for i in rng.permutation(len(replies))]

    grid = Unreliable(message_app(bowl_clients(BOWLS, [5] * 6, COUNTS, learning_rate=0.03)), 6)

    def check(round_, _):
        stores = lambda node: ContextStore(grid.contexts[node])  # noqa: E731
        ledger = server.contract().federation.ledger
        total = accepted.weighted_sum(ledger.versions, stores, lambda node: COUNTS[node - 2])
        if len(ledger.weights) == 6:
            c = server.state.get("control-sum", 0) / ledger.population
            assert c == pytest.approx(total / sum(COUNTS), abs=1e-12)
        assert all(len(context.state) <= 2 for context in grid.contexts.values())
        if round_ <= LAST_WIPE and round_ % 8 == 0:
            grid.contexts[rng.integers(2, 8)].state.clear()

    result = server.start(grid, ArrayRecord([np.zeros(1)]), ROUNDS, evaluate_fn=check)
    assert result.arrays["0"].numpy().item() == pytest.approx(OPTIMUM, abs=1e-8)


@pytest.mark.parametrize("seed", range(2))
def test_in_a_simulation(seed, monkeypatch):
    rng, accepted, working = np.random.default_rng(seed), Accepted(), {}

    class Unreliable(LocalGrid):
        def push_messages(self, messages):
            busy = {reply.metadata.src_node_id for reply, _ in working.values()}
            assert not busy & {message.metadata.dst_node_id for message in messages}
            return super().push_messages(messages)

        def pull_messages(self, message_ids):
            replies = []
            for key in message_ids:
                if key in working:
                    working[key][1] -= 1
                    replies += [] if working[key][1] else [working.pop(key)[0]]
                    continue
                (reply,) = super().pull_messages([key])
                fate = rng.choice(["late", "double", "corrupt", *["ok"] * 12])
                if reply.metadata.message_type == "query":
                    fate = "ok"
                if fate == "late":
                    working[key] = [reply, 2]
                replies += {"ok": [reply], "double": [copy.deepcopy(reply), reply]}.get(fate, [])
                replies += [corrupt(reply, rng)] if fate == "corrupt" else []
            return replies

    def check(event, folder):
        if "row" not in event:
            return
        saved, states = Checkpoint.load(folder.checkpoint), folder.path / "checkpoint/clients"
        versions = dict(zip(saved.server["version-clients"], saved.server["versions"], strict=True))
        total = accepted.weighted_sum(
            versions, lambda c: DiskStore(states / str(c)), COUNTS.__getitem__
        )
        assert saved.state.get("control-sum", 0) == pytest.approx(total, abs=1e-11)
        assert all(len(list(client.iterdir())) <= 2 for client in states.iterdir())
        if event["row"]["round"] in (10, LAST_WIPE):
            shutil.rmtree(states / str(rng.integers(6)))

    by_messages(monkeypatch, Unreliable, 4)
    monkeypatch.setattr(Nodes, "time_for", lambda *_: 0)
    settings = {
        "task": Bowls(BOWLS, COUNTS),
        "algorithm": "scaffold",
        "num_clients": 6,
        "quorum": 0.3,
    }
    settings |= {"rounds": ROUNDS, "fraction_train": 0.85, "momentum": 0, "learning_rate": 0.03}
    folder = followed(check, **settings)
    assert Checkpoint.load(folder.checkpoint).model["x"].item() == pytest.approx(OPTIMUM, abs=1e-8)
    log = (folder.path / "run.log").read_text()
    assert log.count("all clients' states are reset") == 2
    assert "did not reply in time" in log


def test_a_client_whose_data_grows_keeps_the_invariant():
    counts, server = [1, 1], strategy("scaffold")
    grid = LocalGrid(message_app(bowl_clients(BOWLS, [5, 5], counts, learning_rate=0.05)), 2)

    def grow(round_, _):
        counts[0] = min(3, 1 + round_ // 5)

    result = server.start(grid, ArrayRecord([np.zeros(1)]), 100, evaluate_fn=grow)
    assert result.arrays["0"].numpy().item() == pytest.approx(2)  # 3 x + 3 (x - 4) = 0


# The losses (i + 1)(x - 3i)^2 / 2.
THREE = [(1, 0), (2, 3), (3, 6)]


@pytest.mark.parametrize(
    ("changes", "optimum", "resets"),
    [
        ({20: [2, 3, 5]}, (2 * 3 + 3 * 6) / 6, 1),  # the third returns under a new id
        ({3: [2, 3]}, 2 * 3 / 3, 1),  # it leaves for good
        ({20: [2, 3], 23: [2, 3, 4]}, 4, 0),  # it is away briefly
        ({r: [2, 3, 4][: 2 + r // 8 % 2] for r in range(8, 200, 8)}, 4, 1),  # it has regular hours
    ],
)
def test_clients_that_come_and_go_leave_no_variate_behind(changes, optimum, resets, caplog):
    def advance(round_, _):
        online[:] = changes.get(round_ + 1, online)

    grid = LocalGrid(message_app(bowl_clients(THREE, [5] * 3, learning_rate=0.05)), 4)
    grid.contexts[5].node_config["partition-id"] = 2  # the third client, under a new id
    online, grid.get_node_ids = [2, 3, 4], lambda: online
    result = strategy("scaffold").start(grid, ArrayRecord([np.zeros(1)]), 200, evaluate_fn=advance)
    assert result.arrays["0"].numpy().item() == pytest.approx(optimum, abs=1e-6)
    assert caplog.text.count("all clients' states are reset") == resets


def test_nor_does_a_client_that_keeps_failing_in_a_simulation_or_its_resume():
    class Breaks(Bowls):
        def loss(self, output, target):
            if target[0, 1] == 6 and output[0] > 1:  # the third client, after round 1
                raise OSError
            return super().loss(output, target)

    settings = {"algorithm": "scaffold", "num_clients": 3, "momentum": 0, "learning_rate": 0.2}
    whole = quick(Breaks(THREE, [1] * 3), rounds=80, **settings)
    assert whole.state_dict["x"].item() == pytest.approx(2 * 3 / 3, abs=1e-6)
    folder = quick(Breaks(THREE, [1] * 3), rounds=7, **settings).folder
    resumed = quick(Breaks(THREE, [1] * 3), rounds=80, resume=folder, **settings)
    assert without_times(resumed.history) == without_times(whole.history)


def test_a_new_id_leaves_none_behind_in_the_classic_api():
    class Proxy(ClientProxy):
        get_properties = get_parameters = evaluate = reconnect = None

        def __init__(self, node, index):
            super().__init__(str(node))
            self.client = bowl_clients(THREE, [5] * 3, learning_rate=0.05)(
                index, DiskStore(Path(str(node)))
            ).to_client()

        def fit(self, ins, timeout, group_id):
            return self.client.fit(ins)

    def evaluate(round_, model, _):
        seen.append(model[0].item())
        if round_ == 20:
            manager.unregister(manager.all()["2"])
            manager.register(Proxy(9, 2))

    manager, seen = SimpleClientManager(), []
    for index in range(3):
        manager.register(Proxy(index, index))
    initial = ndarrays_to_parameters([np.zeros(1)])
    server = strategy("scaffold", "classic", initial_parameters=initial, evaluate_fn=evaluate)
    Server(client_manager=manager, strategy=server).fit(80, None)
    assert seen[-1] == pytest.approx(4, abs=1e-6)
