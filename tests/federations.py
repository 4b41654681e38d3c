"""Small federations on the real Flower, in either API, and tasks that can be checked by hand."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.serverapp import ServerApp
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task, simulate, simulation, strategies
from fedbloom.clients import TorchClient
from fedbloom.core.quorum import Quorum
from fedbloom.core.reducers import Sum
from fedbloom.core.round import Federation, Round
from fedbloom.engines.local import LocalGrid
from fedbloom.node.app import Node
from fedbloom.server import rounds
from fedbloom.server.nodes import Nodes
from fedbloom.strategies import classic

ALGORITHMS = ["fedavg", "fedprox", "scaffold", "fednova"]
APIS = ["message", "classic"]
CLASSES = dict(zip(ALGORITHMS, ["FedAvg", "FedProx", "Scaffold", "FedNova"], strict=True))


def strategy(algorithm, api="message", **kwargs):
    if algorithm == "fedprox":
        kwargs.setdefault("proximal_mu", 0.1)
    kwargs.setdefault("fraction_evaluate", 0.0)
    return getattr(strategies if api == "message" else classic, CLASSES[algorithm])(**kwargs)


def message_app(client_fn):
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def handle(message, context):
        return client_fn(context.node_config["partition-id"], context).answer(message)

    return app


def federate(server, client_fn, nodes, initial, rounds, grid=LocalGrid):
    """Run `client_fn(index, context)` under a strategy of either API; the final arrays."""
    if hasattr(server, "start"):
        result = server.start(grid(message_app(client_fn), nodes), ArrayRecord(initial), rounds)
        return result.arrays.to_numpy_ndarrays()
    seen = []
    arrays = ArrayRecord(initial).to_numpy_ndarrays() if initial is not None else None
    server.initial_parameters = arrays and ndarrays_to_parameters(arrays)
    server.evaluate_fn = lambda _, model, __: seen.append(model)

    def flower_client(context):
        return client_fn(context.node_config["partition-id"], context).to_client()

    runner = Server(client_manager=SimpleClientManager(), strategy=server)
    runner.set_max_workers(1)  # clients in one process share torch's random numbers
    parts = ServerAppComponents(server=runner, config=ServerConfig(num_rounds=rounds))
    app = ServerApp(server_fn=lambda _: parts)
    app(grid(ClientApp(flower_client), nodes), Context(1, 1, {}, RecordDict(), {}))
    return seen[-1]


class Fixed(NumPyClient):
    """A plain client that always gives the same reply."""

    def __init__(self, arrays, count):
        self.arrays, self.count = [np.asarray(array) for array in arrays], count

    def fit(self, parameters, config):
        return self.arrays, self.count, {}

    def answer(self, message):
        names = [*message.content["arrays"], "extra"]
        arrays = ArrayRecord({n: Array(a) for n, a in zip(names, self.arrays, strict=False)})
        metrics = MetricRecord({"num-examples": self.count})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


class Point(nn.Module):
    """The model is one number, x."""

    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs))


def bowl(curvature, centre, examples):
    """Every example has the loss curvature * (x - centre)^2 / 2."""
    targets = torch.tensor([[curvature, centre]] * examples, dtype=torch.float64).reshape(-1, 2)
    return TensorDataset(torch.zeros(examples, 1), targets)


def bowl_loss(output, target):
    return (target[:, 0] * (output - target[:, 1]) ** 2 / 2).mean()


Q = [(1, 0), (3, 4)]  # f_1 = x^2 / 2 and f_2 = 3 (x - 4)^2 / 2, whose mean is least at 3


def bowl_clients(bowls, steps, counts=None, **options):
    """Clients that take `steps[i]` full-batch steps."""

    def client_fn(i, context):
        data = bowl(*bowls[i], counts[i] if counts else 1)
        return TorchClient(
            Point(), data, context=context, local_epochs=steps[i], loss=bowl_loss, **options
        )

    return client_fn


class Bowls(Task):
    def __init__(self, bowls=Q, counts=(1, 1)):
        self.bowls, self.counts = bowls, counts

    def model(self):
        return Point()

    def train_data(self, client_id):
        return bowl(*self.bowls[client_id], self.counts[client_id])

    def loss(self, output, target):
        return bowl_loss(output, target)


def blobs(examples, seed):
    """Three classes around the corners of a simplex, in four dimensions."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (examples,), generator=generator)
    inputs = torch.randn(examples, 4, generator=generator) + 2 * torch.eye(4)[labels]
    return TensorDataset(inputs, labels)


class Blobs(Task):
    """Has dropout and BatchNorm, and clients of unequal size."""

    def model(self):
        return nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
        )

    def train_data(self, client_id):
        return blobs(20 + 7 * client_id, client_id)

    def test_data(self):
        return blobs(90, 1000)


def quick(task=Blobs, **settings):
    settings = {"rounds": 2, "local_epochs": 1, "num_clients": 4, "batch_size": 8} | settings
    return simulate(task=task, progress=False, **settings)


def followed(listener, **settings):
    """A simulation whose events go to `listener(event, folder)`. Returns the folder."""
    with simulation.opened(settings) as (folder, experiment):
        simulation.Engine("local").run(folder, experiment, lambda event: listener(event, folder))
    return folder


def by_messages(monkeypatch, grid=LocalGrid, nodes=None):
    """Simulations then send Flower's messages, as on its engine, over a grid of this class."""

    def run(_, folder, experiment, listener):
        made = grid(Node(experiment).app, nodes or experiment.settings.nodes(workers=1))
        hosts = Nodes(made, experiment.settings, str(folder.path))
        rounds.simulated(folder, experiment, hosts, listener)

    monkeypatch.setattr(simulation.Engine, "_run_here", run)


def instruction(algorithm, model, **options):
    """The config that a lone client gets in round 1."""
    return strategy(algorithm, **options).contract().instruct(1, model, [0], [0])[0]


def federation(algorithm, layout):
    return Federation(algorithm, Quorum(0), print, layout)


def closed(federation, model, replies):
    """The model after a round with these replies."""
    round_ = Round(federation, 1, model, [c for reply in replies for c in reply.counts], Sum())
    for reply in replies:
        round_.add(reply, list(reply.counts))
    return round_.close()


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def distance(a, b):
    return max((a[name].double() - b[name].double()).abs().max().item() for name in a)


def without_times(history):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in history]
