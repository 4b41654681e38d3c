"""The four rules, on problems whose answers are known in closed form."""

import numpy as np
import pytest
import torch
from federations import (
    APIS,
    Blobs,
    Bowls,
    Point,
    Q,
    bowl_clients,
    closed,
    distance,
    federate,
    federation,
    instruction,
    quick,
    strategy,
)
from hypothesis import given
from hypothesis import strategies as st

from fedbloom.clients import local_training
from fedbloom.core import wire
from fedbloom.core.layout import Layout
from fedbloom.core.reducers import Sum
from fedbloom.core.replies import Reply
from fedbloom.core.round import Round

ZERO = [np.zeros(1)]


def solve(algorithm, steps, rounds, api="message", counts=None, server=None, **options):
    clients = bowl_clients(Q, steps, counts, learning_rate=0.01, **options)
    return federate(strategy(algorithm, api, **server or {}), clients, 2, ZERO, rounds)[0].item()


def contraction(curvature, steps, momentum, rate=0.01):
    """The share of the way to its own optimum that a client covers in a round."""
    error, velocity = 1.0, 0.0
    for _ in range(steps):
        velocity = momentum * velocity + curvature * error
        error -= rate * velocity
    return 1 - error


def test_fedavg_drifts_to_its_fixed_point():
    pulls = [contraction(curvature, 10, 0.9) for curvature, _ in Q]
    fixed_point = np.average([centre for _, centre in Q], weights=pulls)
    assert fixed_point == pytest.approx(2.858, abs=5e-4)
    assert solve("fedavg", [10, 10], 300, momentum=0.9) == pytest.approx(fixed_point, abs=1e-9)


@pytest.mark.parametrize("api", APIS)
def test_scaffold_reaches_the_optimum_under_momentum(api):
    assert solve("scaffold", [10, 10], 300, api, momentum=0.9) == pytest.approx(3, abs=1e-9)


def test_scaffold_reaches_the_optimum_with_unequal_steps():
    """That takes 3,000 rounds, so the rule in plain numbers goes the rest of the way."""

    def after(rounds):
        x, variates = 0.0, [0.0, 0.0]
        for _ in range(rounds):
            c, ends = sum(variates) / 2, []
            for i, ((curvature, centre), steps) in enumerate(zip(Q, [2, 20], strict=True)):
                y, velocity, gradients = x, 0.0, []
                for _ in range(steps):
                    gradients.append(curvature * (y - centre))
                    velocity = 0.9 * velocity + gradients[-1] + c - variates[i]
                    y -= 0.01 * velocity
                variates[i] = sum(gradients) / steps
                ends.append(y)
            x = sum(ends) / 2
        return x

    assert solve("scaffold", [2, 20], 60, momentum=0.9) == pytest.approx(after(60), abs=1e-11)
    assert after(3000) == pytest.approx(3, abs=1e-9)


@pytest.mark.parametrize(("weighting", "optimum"), [("examples", 2), ("uniform", 3)])
def test_scaffold_reaches_the_weighted_optimum(weighting, optimum):
    # 3 x + 1 * 3 (x - 4) = 0 at x = 2.
    found = solve("scaffold", [10, 10], 200, counts=[3, 1], server={"weighting": weighting})
    assert found == pytest.approx(optimum, abs=1e-9)


def test_simulate_reaches_the_optimum_in_float64_with_partial_participation():
    task = Bowls([(1, 0), (3, 4), (2, -1), (1, 6)], [3, 1, 2, 2])
    optimum = (3 * 1 * 0 + 1 * 3 * 4 + 2 * 2 * -1 + 2 * 1 * 6) / (3 * 1 + 1 * 3 + 2 * 2 + 2 * 1)
    settings = {"local_epochs": 10, "momentum": 0, "fraction_train": 0.5, "rounds": 200}
    x = quick(task, algorithm="scaffold", **settings).state_dict["x"]
    assert x.dtype == torch.float64
    assert x.item() == pytest.approx(optimum, abs=1e-8)


def serving(algorithm, **options):
    return federation(strategy(algorithm, **options), Layout.from_flags("x", "1"))


def one_step(server, replies, population):
    server.ledger.size = population
    vectors = [{name: np.array([value], float) for name, value in r.items()} for r in replies]
    replies = [Reply({i: 1}, parts | {"buffers": np.zeros(0)}) for i, parts in enumerate(vectors)]
    return closed(server, {"x": ZERO[0]}, replies)["x"].item()


def test_scaffold_divides_the_variates_changes_by_the_population():
    server = serving("scaffold")
    one_step(server, [{"update": 0, "control": 2}, {"update": 0, "control": 4}], population=4)
    told = Round(server, 2, {"x": ZERO[0]}, [0], Sum()).config
    assert wire.decode(told[wire.VECTOR + "control"]).item() == (2 + 4) / 4


def test_fednova_scales_the_normalised_mean_by_the_mean_work():
    replies = [{"update": 1 / 1, "work": 1}, {"update": 9 / 9, "work": 9}]
    assert one_step(serving("fednova"), replies, population=2) == -5.0


def test_server_momentum_and_learning_rate():
    server = serving("fedavg", server_learning_rate=0.5, server_momentum=0.9)
    moves = [one_step(server, [{"update": 1}], 1) for _ in range(3)]
    assert moves == pytest.approx([-0.5 * 1, -0.5 * 1.9, -0.5 * 2.71])


def constant_gradient(algorithm, steps, server=None, **sgd):
    """The reply of a client whose gradient is always 1."""
    model = Point()
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    config = instruction(algorithm, {"x": ZERO[0]}, **server or {})
    with local_training(model, optimizer, (ZERO, config), None) as training:
        for _ in range(steps):
            model.x.grad = torch.ones_like(model.x)
            optimizer.step()
    arrays, _, notes = training.reply(1)
    return model.x.item(), dict(zip(notes[wire.PARTS].split(","), arrays, strict=True))


def test_fedprox_adds_the_gradient_of_the_squared_distance():
    # y_1 = -0.1, and y_2 = y_1 - 0.1 (1 + 1 * y_1).
    y, _ = constant_gradient("fedprox", 2, {"proximal_mu": 1}, lr=0.1)
    assert y == pytest.approx(-0.19)


@pytest.mark.parametrize(("nesterov", "work"), [(False, 5.61), (True, 8.049)])
def test_fednova_counts_the_work_of_momentum(nesterov, work):
    _, parts = constant_gradient("fednova", 3, lr=0.1, momentum=0.9, nesterov=nesterov)
    assert parts["work"].item() / 0.1 == pytest.approx(work)


@given(st.integers(1, 9), st.sampled_from([0, 0.5, 0.9]), st.sampled_from([0, 0.3]))
def test_fednova_normalises_a_constant_gradient_to_itself(steps, momentum, dampening):
    _, parts = constant_gradient("fednova", steps, lr=0.1, momentum=momentum, dampening=dampening)
    assert parts["update"].item() == pytest.approx(1)


class EqualBlobs(Blobs):
    def train_data(self, client_id):
        return torch.utils.data.Subset(super().train_data(client_id), range(20))


@pytest.mark.parametrize(
    ("task", "settings", "tolerance"),
    [
        (EqualBlobs, {"algorithm": "fednova", "rounds": 3}, 1e-6),
        (Blobs, {"algorithm": "fedprox", "proximal_mu": 0, "rounds": 3}, 0),
        (Blobs, {"algorithm": "scaffold", "rounds": 1}, 0),
    ],
)
def test_special_cases_are_fedavg(task, settings, tolerance):
    plain = quick(task, rounds=settings["rounds"]).state_dict
    assert distance(quick(task, **settings).state_dict, plain) <= tolerance


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_the_uncorrected_gradient_is_clipped(algorithm):
    # Gradients of about -100 and +30 are clipped to -1 and +1, so c_i = -1, +1 and c = -1/2.
    # Round 1 moves x by 0.1 * (3/4 - 1/4). So does round 2, where g + c - c_i = -1/2 for both.
    task = Bowls([(1, 100), (1, -30)], [3, 1])
    settings = {"num_clients": 2, "max_grad_norm": 1, "learning_rate": 0.1, "momentum": 0}
    assert quick(task, algorithm=algorithm, **settings).state_dict["x"].item() == pytest.approx(0.1)


def test_learning_rate_decays_by_round():
    settings = {"num_clients": 1, "learning_rate": 0.1, "learning_rate_decay": 0.5, "rounds": 3}
    x = quick(Bowls([(1, 1)], [1]), **settings).state_dict["x"].item()
    assert 1 - x == pytest.approx((1 - 0.1) * (1 - 0.05) * (1 - 0.025))
