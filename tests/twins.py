"""The four algorithms around a plain loop, written out with no fedbloom code, to compare with."""

import copy
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch
from federations import blobs, federate, strategy
from torch import nn
from torch.utils.data import DataLoader

SIZES = (24, 40)
ROUNDS = 3
MU = 0.1


def by_the_papers(algorithm, make, loop, sizes=SIZES, rounds=ROUNDS):
    """The last state dict. `loop(model, client, step)` calls `step(optimizer)` to take a step.

    `step(optimizer, trained="g")` trains only the parameters whose names begin so.
    """
    x, q = copy.deepcopy(make().state_dict()), [size / sum(sizes) for size in sizes]
    c = [defaultdict(float) for _ in sizes]

    def mean(values):
        return sum(share * value for share, value in zip(q, values, strict=True))

    def local(i):
        model, grads, a, b = make(), defaultdict(list), defaultdict(float), defaultdict(float)
        model.load_state_dict(x)
        names = {p: n for n, p in model.named_parameters() if p.requires_grad}

        def step(optimizer, trained=""):
            for group in optimizer.param_groups:
                for y, n in ((y, names[y]) for y in group["params"] if y in names):
                    if not n.startswith(trained):
                        continue
                    grads[n].append(y.grad.double().clone())
                    b[optimizer, n] = group.get("momentum", 0) * b[optimizer, n] + 1
                    a[n] += group["lr"] * b[optimizer, n]
                    if algorithm == "fedprox":
                        y.grad = y.grad + MU * (y.detach() - x[n]).to(y)
                    if algorithm == "scaffold":
                        y.grad = y.grad + (mean(each[n] for each in c) - c[i][n] + 0 * y).to(y).data
            optimizer.step()

        loop(model.train(), i, step)
        return model.state_dict(), a, {n: sum(g) / len(g) for n, g in grads.items()}

    for _ in range(rounds):
        y, a, c = zip(*map(local, range(len(sizes))), strict=True)
        new = {n: mean(each[n].double() for each in y) for n in x}
        for n in a[0] if algorithm == "fednova" else []:
            normalised = ((x[n].double() - y_i[n]) / a_i[n] for y_i, a_i in zip(y, a, strict=True))
            new[n] = x[n] - mean(a_i[n] for a_i in a) * mean(normalised)
        x = {n: v if x[n].is_floating_point() else (v + 0.5).long() for n, v in new.items()}
    return x


def in_an_app(algorithm, make, client, initial=None):
    """The server's last model, with `client(model, index, message, context)` on two nodes."""

    def node(index, context):
        return SimpleNamespace(answer=lambda message: client(make(), index, message, context))

    initial = make().state_dict() if initial is None else initial
    arrays = federate(strategy(algorithm), node, 2, initial, ROUNDS)
    return dict(zip(initial, map(torch.from_numpy, arrays), strict=True))


def assert_follows(found, expected, atol=1e-9):
    torch.testing.assert_close(dict(found), dict(expected), atol=atol, rtol=0)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def batches_of(client):
    """Three batches for one client and five for the other, without which FedNova is FedAvg."""
    return DataLoader(blobs(SIZES[client], client), 8)


def usual_loop(model, client, step, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for inputs, labels in batches_of(client):
        optimizer.zero_grad()
        (scale * nn.functional.cross_entropy(model(inputs), labels)).backward()
        step(optimizer)


def from_the_docs(page, after):
    """The first Python block that follows some text on a page."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.search(r"```python\n(.*?)```", text[text.index(after) :], re.S)[1]
