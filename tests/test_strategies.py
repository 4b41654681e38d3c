"""The strategies in someone else's Flower app, in both APIs."""

import logging
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from federations import (
    ALGORITHMS,
    APIS,
    Blobs,
    Fixed,
    Q,
    blobs,
    bowl_clients,
    federate,
    instruction,
    message_app,
    strategy,
)
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, Status
from flwr.server import strategy as flower_classic
from flwr.serverapp import strategy as flower
from test_faults import raises
from torch.utils.data import DataLoader

from fedbloom.clients import FedNovaClient, FedProxClient, ScaffoldClient, TorchClient
from fedbloom.engines.local import LocalGrid
from fedbloom.errors import ProtocolError, QuorumError

every_api = pytest.mark.parametrize("api", APIS)
MODEL = [np.zeros(2, np.float32), np.array(0)]
CLIENTS = dict(
    zip(ALGORITHMS, [TorchClient, FedProxClient, ScaffoldClient, FedNovaClient], strict=True)
)


def fixed(*replies):
    return lambda i, _: Fixed(*replies[i])


def flowers(api, name="FedAvg", **kwargs):
    module = flower if api == "message" else flower_classic
    return getattr(module, name)(fraction_evaluate=0.0, **kwargs)


@every_api
def test_fedavg_matches_flowers_on_plain_clients(api):
    rng = np.random.default_rng(0)
    replies = [([rng.normal(size=(3, 2)).astype(np.float32)], count) for count in (5, 1, 17)]
    ours, theirs = (
        federate(server, fixed(*replies), 3, [np.ones((3, 2), np.float32)], 2)[0]
        for server in (strategy("fedavg", api), flowers(api))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@every_api
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (([[np.nan, 1], 100], 1), "NaN or infinity"),
        (([[np.inf, 1], 100], 1), "NaN or infinity"),
        (([[9.0], 100], 1), "has shape (1,), not (2,)"),
        (([[9.0, 9.0]], 1), "lacks the array '1'"),
        (([[9.0, 9.0], 100, 0], 1), "that the model has not"),
        (([["a", "b"], 100], 1), "not real numbers"),
        (([[9.0, 9.0], 100], -1), "example count is -1"),
    ],
)
def test_a_bad_reply_is_dropped_with_its_reason(api, position, bad, reason, caplog):
    replies = [([[1.0, 2.0], 100], 1), ([[5.0, 6.0], 100], 3)]
    replies.insert(position, bad)
    with caplog.at_level(logging.WARNING, "flwr"):
        weights, counter = federate(strategy("fedavg", api), fixed(*replies), 3, MODEL, 1)
    np.testing.assert_array_equal(weights, np.float32([4, 5]), strict=True)
    np.testing.assert_array_equal(counter, np.array(100), strict=True)
    assert reason in caplog.text


@every_api
def test_a_run_in_which_every_client_fails_does_not_complete(api):
    with pytest.raises(QuorumError, match=r"3 round.*has shape"):
        federate(strategy("fedavg", api), lambda *_: Fixed([[1.0], 0], 1), 2, MODEL, 10)


@every_api
@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_a_plain_client_is_told_what_to_add(api, algorithm):
    with pytest.raises(ProtocolError, match="local_training"):
        federate(strategy(algorithm, api), lambda *_: Fixed(MODEL, 1), 2, MODEL, 1)


@every_api
def test_clients_that_apply_mu_themselves_are_served(api):
    seen = []

    class OwnMu(Fixed):
        def fit(self, parameters, config):
            seen.append(config["proximal_mu"])
            return super().fit(parameters, config)

        def answer(self, message):
            seen.append(message.content["config"]["proximal-mu"])
            return super().answer(message)

    server = strategy("fedprox", api, proximal_mu=0.3, clients_apply_mu=True)
    assert federate(server, lambda *_: OwnMu([[1.0, 1.0], 1], 1), 2, MODEL, 1)[0][0] == 1
    assert seen == [0.3, 0.3]


@every_api
def test_a_server_step_on_plain_clients_needs_to_know_the_buffers(api):
    ones, clients = [np.ones(1), np.ones(1)], lambda *_: Fixed([[0.1], [0.1]], 1)
    with pytest.raises(ProtocolError, match=r"buffers=\[\]"):
        federate(strategy("fedavg", api, server_learning_rate=2), clients, 2, ones, 1)
    server = strategy("fedavg", api, server_learning_rate=2, buffers=[1])
    assert np.ravel(federate(server, clients, 2, ones, 1)) == pytest.approx([1 - 2 * 0.9, 0.1])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_both_apis_give_the_same_model(algorithm):
    def client(i, context):
        model = Blobs().model()
        model[3].p = 0
        loader = DataLoader(blobs(17 + 9 * i, i), batch_size=8)
        return CLIENTS[algorithm](model, loader, context=context, momentum=0.9)

    initial = Blobs().model().state_dict()
    models = [
        federate(strategy(algorithm, api, server_momentum=0.5), client, 3, initial, 4)
        for api in APIS
    ]
    assert not np.allclose(models[0][0], initial["0.weight"])
    for ours, theirs in zip(*models, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, rtol=0, strict=True)


@every_api
@pytest.mark.parametrize("name", ["FedAvg", "FedProx"])
def test_our_clients_serve_flowers_strategies(api, name):
    options = {"proximal_mu": 0.5} if name == "FedProx" else {}
    servers = flowers(api, name, **options), strategy(name.lower(), api, **options)
    theirs, ours = (federate(s, bowl_clients(Q, [3, 9]), 2, [np.zeros(1)], 3)[0] for s in servers)
    assert ours == pytest.approx(theirs)


def test_a_client_class_refuses_another_algorithm():
    client = ScaffoldClient(Blobs().model(), blobs(8, 0))
    with pytest.raises(ProtocolError, match="asks for fedavg"):
        client.fit(client.get_parameters({}), {})


def test_message_api_arguments_keep_their_meaning():
    sent, aggregated, evaluated = [], [], []

    def client(i, context):
        made = ScaffoldClient(torch.nn.Linear(4, 3), blobs(8, i), blobs(5, 9), context=context)
        answer = made.answer
        made.answer = lambda message: sent.append(message.content) or answer(message)
        return made

    server = strategy(
        "scaffold",
        fraction_train=0.5,
        fraction_evaluate=0.1,
        min_evaluate_nodes=2,
        weighted_by_key="n",
        arrayrecord_key="weights",
        configrecord_key="options",
        train_metrics_aggr_fn=lambda replies, key: aggregated.append(replies) or MetricRecord(),
    )
    config, initial = ConfigRecord({"mine": 1}), ArrayRecord(torch.nn.Linear(4, 3).state_dict())
    result = server.start(
        LocalGrid(message_app(client), 6),
        initial,
        num_rounds=2,
        train_config=config,
        evaluate_fn=lambda _, arrays: evaluated.append(list(arrays)),
    )
    assert len(sent) == 2 * (3 + 2)
    assert (sent[0]["options"]["mine"], sent[-1]["options"]["server-round"]) == (1, 2)
    assert [list(content["weights"]) for content in sent] == [["weight", "bias"]] * 10
    assert [*evaluated, list(result.arrays)] == [["weight", "bias"]] * 4
    assert [(list(r), r["metrics"]["n"]) for r in aggregated[1]] == [(["metrics"], 8)] * 3
    assert set(result.evaluate_metrics_clientapp[2]) == {"loss", "accuracy"}
    assert config == ConfigRecord({"mine": 1})


def test_classic_arguments_keep_their_meaning_and_a_client_can_give_the_first_model():
    seen = []
    server = strategy(
        "scaffold",
        "classic",
        fraction_fit=0.5,
        on_fit_config_fn=lambda round_: {"local-epochs": round_},
        fit_metrics_aggregation_fn=lambda results: seen.append(results) or {},
    )
    assert len(federate(server, bowl_clients(Q * 3, [1] * 6), 6, None, 2)) == 1
    assert [[(n, set(m), m["steps"]) for n, m in results] for results in seen] == [
        [(1, {"steps", "train-loss"}, round_)] * 3 for round_ in (1, 2)
    ]


@every_api
def test_waiting_for_nodes_has_a_deadline(api):
    with pytest.raises(QuorumError, match=r"only 1 of the 2 .* connected: \['?2'?\]"):
        federate(strategy("fedavg", api, node_timeout=0), fixed((MODEL, 1)), 1, MODEL, 1)


def test_the_cohort_is_sized_after_the_wait():
    class Late(LocalGrid):
        calls = 0

        def get_node_ids(self):
            self.calls += 1
            return super().get_node_ids() if self.calls > 1 else []

    replies = [([[float(i)]], 1) for i in range(5)]
    assert federate(strategy("fedavg"), fixed(*replies), 5, [np.zeros(1)], 1, Late)[0] == 2


def test_a_node_that_outlasts_the_timeout_gets_no_more_work_until_it_answers():
    cohorts = []

    class Slow(LocalGrid):
        def send_and_receive(self, messages, *, timeout=None):
            ids = self.push_messages(messages)
            cohorts.extend([sorted(m.metadata.dst_node_id for m in messages)] * bool(messages))
            if len(cohorts) == 1:
                time.sleep(timeout)
                ids = [i for i, m in zip(ids, messages, strict=True) if m.metadata.dst_node_id != 2]
            return super().pull_messages(ids)

        def pull_messages(self, message_ids):
            return super().pull_messages(message_ids) if len(cohorts) >= 3 else []

    grid = Slow(message_app(lambda *_: Fixed(MODEL, 1)), 3)
    strategy("fedavg").start(grid, ArrayRecord(MODEL), num_rounds=4, timeout=0.05)
    assert cohorts == [[2, 3, 4], [3, 4], [3, 4], [2, 3, 4]]


def test_plain_fedavg_sends_a_client_nothing_of_its_own():
    assert instruction("fedavg", {"x": np.zeros(1)}) == {}


def test_a_short_classic_run_whose_clients_all_raise_does_not_complete():
    with pytest.raises(QuorumError, match="on fire"):
        federate(strategy("fedavg", "classic"), lambda *_: raises(None), 2, MODEL, 1)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "bad",
    [
        {"loss": [9.0, 9.0], "num-examples": 1},
        {"loss": np.nan, "num-examples": 1},
        {"loss": 9.0, "num-examples": -1},
        {"loss": 9.0},
    ],
)
def test_a_bad_evaluation_is_left_out(position, bad):
    told = [{"loss": 1.0, "num-examples": 1}, {"loss": 5.0, "num-examples": 3}]
    told.insert(position, bad)

    class Evaluates(Fixed):
        def answer(self, message):
            return Message(RecordDict({"m": MetricRecord(self.count)}), reply_to=message)

    grid = LocalGrid(message_app(lambda i, _: Evaluates([], told[i])), 3)
    server = strategy("fedavg", fraction_train=0.0, fraction_evaluate=1.0)
    assert server.start(grid, ArrayRecord(MODEL), 1).evaluate_metrics_clientapp[1]["loss"] == 4


def test_and_in_the_classic_api():
    told = [(np.nan, 1), (1.0, 1), (9.0, -1), (5.0, 3)]
    results = [
        (SimpleNamespace(cid=str(i)), EvaluateRes(Status(Code.OK, ""), loss, count, {}))
        for i, (loss, count) in enumerate(told)
    ]
    assert strategy("fedavg", "classic").aggregate_evaluate(2, results, [])[0] == 4
