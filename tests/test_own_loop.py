"""`local_training` around loops that are not ours."""

import copy

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, Point, blobs, federate, instruction, strategy
from flwr.client import NumPyClient
from torch import nn

from fedbloom.clients import local_training
from fedbloom.clients.state import DiskStore
from fedbloom.core import wire
from fedbloom.errors import ProtocolError

OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "adam": lambda groups: torch.optim.Adam(groups, 0.01),
}
SIZES = [24, 40]


def make(kind):
    torch.manual_seed(0)
    model = Blobs().model().double()
    model[3].p = 0
    model[0].bias.requires_grad_(False)
    groups = [{"params": model[:4].parameters()}, {"params": model[4].parameters(), "lr": 0.02}]
    return model, OPTIMIZERS[kind](groups)


def loop(model, optimizer, client, before_step=lambda: None):
    """With accumulation, clipping and a schedule."""
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for i, (inputs, labels) in enumerate(
        torch.utils.data.DataLoader(blobs(SIZES[client], client), 4)
    ):
        nn.functional.cross_entropy(model(inputs.double()), labels).backward()
        if i % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            before_step()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def by_the_papers(algorithm, kind, rounds):
    """The four rules, written out with no fedbloom code."""
    x, q = copy.deepcopy(make(kind)[0].state_dict()), np.array(SIZES) / sum(SIZES)
    names = [n for n, p in make(kind)[0].named_parameters() if p.requires_grad]
    c = [dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)]

    def local(i):
        model, optimizer = make(kind)
        model.load_state_dict(x)
        grads, a, b = {n: [] for n in names}, dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)

        def before_step():
            for n in names:
                y = model.get_parameter(n)
                grads[n].append(y.grad.clone())
                b[n] = (0.9 if kind == "sgd" else 0) * b[n] + 1
                a[n] += optimizer.param_groups[n.startswith("4.")]["lr"] * b[n]
                if algorithm == "fedprox":
                    y.grad += 0.1 * (y.detach() - x[n])
                if algorithm == "scaffold":
                    y.grad += q[0] * c[0][n] + q[1] * c[1][n] - c[i][n]

        loop(model, optimizer, i, before_step)
        return model.state_dict(), a, {n: sum(g) / len(g) for n, g in grads.items()}

    for _ in range(rounds):
        y, a, c = zip(local(0), local(1), strict=True)
        mean = {n: q[0] * y[0][n].double() + q[1] * y[1][n].double() for n in x}
        for n in names if algorithm == "fednova" else []:
            work = q[0] * a[0][n] + q[1] * a[1][n]
            mean[n] = x[n] - work * sum(q[i] * (x[n] - y[i][n]) / a[i][n] for i in (0, 1))
        x = {n: v if x[n].is_floating_point() else (v + 0.5).long() for n, v in mean.items()}
    return [value.numpy() for value in x.values()]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_rich_loop_follows_the_papers(algorithm, kind):
    class Own(NumPyClient):
        def __init__(self, index, context):
            self.index, self.context = index, context

        def answer(self, received):
            model, optimizer = make(kind)
            with local_training(model, optimizer, received, self.context) as training:
                loop(model, optimizer, self.index)
            assert training.steps == SIZES[self.index] / 8
            return training.reply(SIZES[self.index])

    found = federate(strategy(algorithm), Own, 2, make(kind)[0].state_dict(), 3)
    for ours, expected in zip(found, by_the_papers(algorithm, kind, 3), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-9, strict=True)


def begin(model, optimizer, algorithm="scaffold", store=None, **config):
    arrays = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    sent = instruction(algorithm, arrays)
    return local_training(model, optimizer, (list(arrays.values()), sent | config), store)


def test_a_closure_and_an_unused_parameter_are_corrected(tmp_path):
    model = nn.ModuleList([Point(), Point()])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    control = {wire.VECTOR + "control": wire.encode(np.array([10.0, 20.0]))}
    with begin(model, optimizer, store=DiskStore(tmp_path), **control):
        optimizer.step(lambda: model[0].x.sum().backward())
    optimizer.zero_grad()
    optimizer.step()  # outside the block nothing is added
    assert [point.x.item() for point in model] == [-11, -20]


def test_mistakes_are_explained(tmp_path):
    model, store = nn.Linear(1, 1), DiskStore(tmp_path)
    optimizer = torch.optim.SGD([model.weight], 1.0)
    with pytest.raises(ProtocolError, match="pass Flower's context"):
        begin(model, optimizer).__enter__()
    with pytest.raises(ProtocolError, match="holds none of the model's"):
        begin(nn.Linear(1, 1), optimizer).__enter__()
    with pytest.raises(ProtocolError, match="Import the module"):
        begin(model, optimizer, **{wire.RULE: "unheard-of"}).__enter__()
    with begin(model, optimizer, store=store) as training:
        with pytest.raises(ProtocolError, match="took no step"):
            training.reply(1)
        optimizer.step()
        model.bias.data += 1
        with pytest.raises(ProtocolError, match="bias was trained, but not by"):
            training.reply(1)
