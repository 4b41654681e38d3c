"""Small inputs that broke other federated tools."""

import gc
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from federations import (
    ALGORITHMS,
    APIS,
    Blobs,
    Bowls,
    Fixed,
    Point,
    blobs,
    bowl_clients,
    by_messages,
    federate,
    followed,
    instruction,
    quick,
    same,
    strategy,
)
from torch import nn

from fedbloom.clients import TorchClient, local_training
from fedbloom.clients.state import DiskStore
from fedbloom.core import wire
from fedbloom.errors import QuorumError, SettingsError
from fedbloom.runs.checkpoint import Checkpoint

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@every_algorithm
def test_batchnorm_keeps_every_shape_and_dtype(algorithm):
    state = quick(algorithm=algorithm).state_dict
    plain = Blobs().model().state_dict()
    assert {k: (v.shape, v.dtype) for k, v in state.items()} == {
        k: (v.shape, v.dtype) for k, v in plain.items()
    }


class SetsBuffers(TorchClient):
    """Takes one step, and leaves given values in its BatchNorm layer."""

    def fit(self, parameters, config):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        with local_training(self.model, optimizer, (parameters, config), self.context) as training:
            optimizer.step()
            self.model.running_var.fill_(0.1)
            self.model.num_batches_tracked.fill_(self.local_epochs)
        return training.reply(self.train_data)


@every_algorithm
@pytest.mark.parametrize("api", APIS)
def test_buffers_get_the_plain_mean_whatever_the_servers_step(algorithm, api):
    def client(i, context):
        return SetsBuffers(nn.BatchNorm1d(1), [1, 3][i], context=context, local_epochs=[10, 30][i])

    server = strategy(algorithm, api, server_learning_rate=2, server_momentum=0.5)
    *_, variance, counter = federate(server, client, 2, nn.BatchNorm1d(1).state_dict(), 1)
    assert variance.item() == pytest.approx(0.1)
    assert (counter.dtype, counter.shape, counter.item()) == (np.int64, (), (10 + 3 * 30) / 4)


class FrozenFirst(Blobs):
    def model(self):
        torch.manual_seed(7)
        model = super().model()
        model[0].requires_grad_(False)
        return model


@every_algorithm
def test_a_frozen_layer_stays_and_has_no_control_variate(algorithm):
    result = quick(FrozenFirst, algorithm=algorithm, weight_decay=0.1, server_momentum=0.5)
    initial = FrozenFirst().model().state_dict()
    assert torch.equal(result.state_dict["0.weight"], initial["0.weight"])
    assert not torch.equal(result.state_dict["4.weight"], initial["4.weight"])
    checkpoint = Checkpoint.load(result.folder / "checkpoint/state.npz")
    assert "0.weight" not in checkpoint.model
    trainable = 8 + 8 + 8 * 3 + 3
    assert [v.size for v in checkpoint.state.values()] == [trainable] * (algorithm == "scaffold")


@every_algorithm
def test_weights_count_examples_not_batches(algorithm):
    # One step at rate 1 takes each client to its centre: (1 * 0 + 32 * 33) / 33.
    task, settings = Bowls([(1, 0), (1, 33)], [1, 32]), {"batch_size": 32, "learning_rate": 1}
    result = quick(task, algorithm=algorithm, num_clients=2, rounds=1, **settings)
    assert result.state_dict["x"].item() == pytest.approx(32)


@every_algorithm
@pytest.mark.parametrize(
    ("examples", "batch", "epochs", "norm", "steps"),
    [(10, 4, 2, False, 6), (5, 32, 1, False, 1), (33, 32, 1, False, 2), (33, 32, 1, True, 1)],
)
def test_steps_are_counted_as_taken(algorithm, examples, batch, epochs, norm, steps, tmp_path):
    model = Blobs().model() if norm else nn.Linear(4, 3)
    sizes = []
    model.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    options = {"batch_size": batch, "local_epochs": epochs, "context": DiskStore(tmp_path)}
    client = TorchClient(model, blobs(examples, 0), **options)
    arrays = client.get_parameters({})
    config = instruction(algorithm, dict(enumerate(arrays)))
    _, count, notes = client.fit(arrays, config)
    assert (count, notes["steps"], len(sizes)) == (examples, steps, steps)
    assert sum(sizes) == examples * epochs


@every_algorithm
def test_batchnorm_survives_a_client_of_one_example(algorithm):
    class Tiny(Blobs):
        def train_data(self, client_id):
            return blobs([1, 9][client_id], 0)

    assert quick(Tiny, algorithm=algorithm, num_clients=2).history[-1]["clients"] == 2


@every_algorithm
@pytest.mark.parametrize("api", APIS)
def test_a_client_without_examples_has_no_weight(algorithm, api):
    clients = bowl_clients([(1, 9), (1, 5)], [1, 1], [0, 5], learning_rate=1)
    assert federate(strategy(algorithm, api), clients, 2, [np.zeros(1)], 1)[0] == pytest.approx(5)


@every_algorithm
@pytest.mark.parametrize("api", APIS)
def test_no_examples_at_all_is_an_error(algorithm, api):
    clients = bowl_clients([(1, 9), (1, 5)], [1, 1], [0, 0])
    with pytest.raises(QuorumError, match="0 examples"):
        federate(strategy(algorithm, api), clients, 2, [np.zeros(1)], 1)


def test_empty_clients_in_a_simulation():
    settings = {"num_clients": 2, "learning_rate": 1, "rounds": 1}
    assert quick(Bowls([(1, 9), (1, 5)], [0, 5]), **settings).state_dict["x"].item() == 5
    with pytest.raises(SettingsError, match="0 training examples"):
        quick(Bowls(counts=[0, 0]), **settings)


def test_a_control_variate_survives_a_round_off(tmp_path):
    server, model = strategy("scaffold").contract(), {"x": np.zeros(1)}
    changes = []
    for client in (0, 1, 0):
        config = server.instruct(1, model, [client], [0, 1])[client]
        rebuilt = bowl_clients([(1, 2), (1, 6)], [1, 1])(client, DiskStore(tmp_path / str(client)))
        arrays, _, notes = rebuilt.fit([np.zeros(1)], config)
        changes.append(arrays[notes[wire.PARTS].split(",").index("control")].item())
        server.federation.ledger.versions[client] = config[wire.STATE_TO]
    assert changes == [-2, -6, 0]  # the gradient at 0 is -2 both times


@every_algorithm
def test_the_number_of_nodes_does_not_change_the_model(algorithm, monkeypatch):
    expected = quick(algorithm=algorithm, num_clients=7, rounds=3).state_dict
    by_messages(monkeypatch, nodes=3)
    assert same(quick(algorithm=algorithm, num_clients=7, rounds=3).state_dict, expected)


@pytest.mark.parametrize("api", APIS)
def test_node_ids_and_reply_order_do_not_change_the_model(api):
    values = [1e16, 1.0, -1e16, 3.0, 0.1]  # their float sum depends on the order
    found = set()
    for seed in range(6):
        order = np.random.default_rng(seed).permutation(5)
        clients = lambda i, _, order=order: Fixed([[values[order[i]]]], 1)  # noqa: E731
        found.add(federate(strategy("fedavg", api), clients, 5, [np.zeros(1)], 1)[0].item())
    assert len(found) == 1


def test_a_second_run_never_picks_up_the_first_ones_state():
    first, second = quick(algorithm="scaffold"), quick(algorithm="scaffold")
    assert first.folder != second.folder
    assert same(first.state_dict, second.state_dict)


@every_algorithm
def test_data_is_loaded_once_and_memory_is_flat(algorithm):
    loads, held = Counter(), []

    class Watched(Blobs):
        def model(self):
            return nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 3))  # 160 kB

        def train_data(self, client_id):
            loads[client_id] += 1
            return blobs(8, client_id)

    def listener(event, _):
        if event.get("row", {}).get("round") in (5, 20):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        if "start" in event:
            tracemalloc.start()
        if len(held) == 2:
            tracemalloc.stop()

    settings = {"task": Watched, "algorithm": algorithm, "num_clients": 3, "local_epochs": 1}
    followed(listener, **settings, learning_rate=1e-4)
    assert loads == {0: 1, 1: 1, 2: 1}
    assert held[1] - held[0] < 160_000  # 15 rounds keep less than one model


@every_algorithm
def test_tied_parameters_are_corrected_once(algorithm):
    class Tied(Point):
        def __init__(self):
            super().__init__()
            self.again = self.x

    def run(model):
        def client(i, context):
            made = bowl_clients([(1, 0), (3, 4)], [3, 5], learning_rate=0.1)(i, context)
            made.model = model()
            return made

        return federate(strategy(algorithm), client, 2, model().state_dict(), 3)

    assert run(Tied) == [*run(Point), *run(Point)]
