"""Robust aggregation and attacks, and the new methods in a user's own app."""

import numpy as np
import psutil
import pytest
import torch
from federations import APIS, Blobs, Bowls, Fixed, Q, blobs, bowl_clients, federate, quick
from scipy import optimize, stats
from torch import nn

from fedbloom import Task, simulate, strategies
from fedbloom.clients import LocalRule, TorchClient, load_personal, local_training
from fedbloom.clients.state import DiskStore
from fedbloom.core import attacks, optimizers, robust
from fedbloom.errors import QuorumError, SettingsError
from fedbloom.settings import AGGREGATIONS, ATTACKS, OPTIMIZERS
from fedbloom.strategies import classic

every_rule = pytest.mark.parametrize("rule", robust.AGGREGATIONS)
both_apis = pytest.mark.parametrize("api", APIS)


def made(name, api, **options):
    return getattr(strategies if api == "message" else classic, name)(
        fraction_evaluate=0, **options
    )


def by_hand(rule, rows, f, mixing):
    def nearest(row):
        return sorted(rows, key=lambda other: np.linalg.norm(other - row))

    n = len(rows)
    if mixing:
        rows = np.array([np.mean(nearest(row)[: n - f], 0) for row in rows])
    if rule == "median":
        return np.median(rows, 0)
    if rule == "trimmed-mean":
        return np.sort(rows, 0)[f:-f].mean(0)
    if rule == "krum":
        scores = [((np.array(nearest(r)[1 : n - f - 1]) - r) ** 2).sum() for r in rows]
        return rows[np.argsort(scores)[: n - f]].mean(0)
    options = {"method": "Nelder-Mead", "options": {"xatol": 1e-9, "fatol": 1e-14}}
    return optimize.minimize(
        lambda z: np.linalg.norm(rows - z, axis=1).sum(), rows.mean(0), **options
    ).x


@every_rule
@pytest.mark.parametrize("mixing", [False, True])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_rule_is_its_definition_at_any_scale(rule, mixing, scale):
    for seed in range(6):
        rows, f = np.random.default_rng(seed).normal(size=(7 + seed, 3)), 1 + seed % 2
        updates = robust.Updates([*(rows * scale)])
        found = robust.AGGREGATIONS[rule].combine(updates.mixed(f) if mixing else updates, f)
        assert found / scale == pytest.approx(by_hand(rule, rows, f, mixing), abs=1e-4)


def test_the_settings_name_all_that_there_is():
    assert tuple(robust.AGGREGATIONS) == AGGREGATIONS
    assert tuple(optimizers.OPTIMIZERS) == OPTIMIZERS
    assert (*attacks.FORGERIES, "label-flip") == ATTACKS


def test_long_updates_are_taken_in_blocks():
    rows = np.random.default_rng(0).normal(size=(6, 50_001)).astype(np.float32)
    found = robust.krum(robust.Updates([*rows]).mixed(1), 1)
    assert found == pytest.approx(by_hand("krum", rows.astype(float), 1, True), abs=1e-12)


def with_plain_clients(api, replies, **options):
    server = made("FedAvg", api, **options)

    def client(i, _):
        return Fixed([np.array([float(replies[i][0])])], replies[i][1])

    return federate(server, client, len(replies), [np.zeros(1)], 1)[0].item()


@both_apis
@every_rule
@pytest.mark.parametrize("mixing", [False, True])
@pytest.mark.parametrize("bad", [(np.nan, 1), (1e3, 10**9), (1e300, 1), (-1e38, 1)])
def test_one_bad_reply_cannot_move_the_model_beyond_the_honest_ones(api, rule, mixing, bad):
    honest = [(value, 1) for value in (1, 2, 3, 4, 5)]
    found = with_plain_clients(api, [*honest, bad], aggregation=rule, tolerate=1, mixing=mixing)
    assert 2 <= round(found, 4) <= 4


def test_the_trimmed_mean_trims_among_four_and_the_mean_never_mixes():
    replies = [(1, 1), (2, 1), (4, 5), (100, 1)]
    trimmed = {"aggregation": "trimmed-mean", "mixing": False}
    assert with_plain_clients("message", replies, tolerate=1, **trimmed) == 3
    assert with_plain_clients("message", replies, tolerate=1) == 123 / 8


def test_a_round_with_too_few_replies_for_the_rule_does_not_count():
    with pytest.raises(QuorumError, match="where 3 are needed"):
        with_plain_clients(
            "message", [(1, 1), (9, 1), (np.nan, 1)], aggregation="median", tolerate=1
        )


def test_a_stack_that_will_not_fit_is_refused(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(SettingsError, match="would hold 4 updates"):
        quick(aggregation="median", tolerate=1)


def test_the_forged_updates_are_the_published_ones():
    rows = np.random.default_rng(0).normal(size=(12, 4))
    own, honest = [*rows[:3]], rows[3:]
    z = stats.norm.ppf((12 - 3 - 4) / (12 - 3))
    assert attacks.alie(own, honest, 0)[2] == pytest.approx(honest.mean(0) + z * honest.std(0))
    assert attacks.alie(own, honest, 1.5)[0] == pytest.approx(honest.mean(0) + 1.5 * honest.std(0))
    assert np.mean([*honest, *attacks.ipm(own, honest, 0)], 0) == pytest.approx(-honest.sum(0) / 12)


@pytest.mark.parametrize(("attack", "sent"), [("sign-flip", -1), ("ipm", -6), ("alie", 1)])
def test_an_attacker_sends_its_forgery_and_its_loss_is_left_out(attack, sent):
    result = quick(Bowls([(1, 4)] * 4, (1,) * 4), attack=attack, attackers=1, rounds=1)
    assert result.state_dict["x"].item() == pytest.approx(0.04 * (3 + sent) / 4)
    assert result.history[0]["train-loss"] == 8


@pytest.mark.parametrize("kind", ["class", "number", "binary", "count", "shares"])
def test_a_label_flipper_trains_on_the_flipped_labels_and_is_not_scored(kind):
    class Flippable(Task):
        def __init__(self, flipped=()):
            self.flipped = flipped

        def model(self):
            return nn.Linear(4, 3 if kind in ("class", "shares") else 1)

        def train_data(self, client_id):
            x, y = blobs(30, client_id).tensors
            y, other = {
                "class": (y, 2 - y),
                "number": (y + 0.5, -y - 0.5),
                "binary": ((y > 0) / 2 + 0.25, (y == 0) / 2 + 0.25),
                "count": (y, -y),
                "shares": (torch.eye(3)[y], torch.eye(3)[2 - y]),
            }[kind]
            return torch.utils.data.TensorDataset(x, other if client_id in self.flipped else y)

        def loss(self, output, target):
            if kind in ("class", "shares"):
                return nn.functional.cross_entropy(output, target)
            return ((output[:, 0] - target) ** 2).mean()

    attacked = quick(Flippable(), attack="label-flip", attackers=2, fraction_evaluate=1)
    named = (attacked.folder / "run.log").read_text().partition("[")[2].partition("]")[0]
    flipped = [*map(int, named.split(","))]
    expected = quick(Flippable(flipped), fraction_evaluate=1)
    assert torch.equal(attacked.state_dict["weight"], expected.state_dict["weight"])
    assert attacked.history[-1]["client-loss"] != expected.history[-1]["client-loss"]


def test_on_digits_the_robust_rule_survives_what_ruins_the_mean():
    settings = {"num_clients": 12, "alpha": 1, "rounds": 50, "local_epochs": 3, "progress": False}
    settings |= {"learning_rate": 0.05, "attack": "ipm", "attackers": 3, "evaluate_every": 0}
    assert simulate(**settings).history[-1]["accuracy"] < 0.3
    settings |= {"aggregation": "trimmed-mean", "tolerate": 3}
    found = [simulate(**settings, seed=seed).history[-1]["accuracy"] for seed in range(5)]
    assert np.mean(found) > 0.939 - 0.03  # one seed says little, as it chooses the attackers


@both_apis
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("FedAdam", 0.01 * 0.2 / (np.sqrt(0.99e-6 + 0.04) + 1e-3)),
        ("FedYogi", 0.01 * 0.2 / (np.sqrt(1e-6 + 0.04) + 1e-3)),
        ("FedAdagrad", 0.1 * 2 / (np.sqrt(1e-6 + 4) + 1e-3)),
    ],
)
def test_a_server_optimizer_drives_plain_clients(api, name, step):
    def client(i, _):
        return Fixed([np.array([1.0 + 2 * i])] * 2, 1)

    found = federate(made(name, api, buffers=[1]), client, 2, [np.zeros(1)] * 2, 1)
    assert np.concatenate(found) == pytest.approx([step, 2], rel=1e-12)


@both_apis
def test_feddyn_reaches_the_optimum_in_a_users_app(api):
    clients = bowl_clients(Q, [20, 20], learning_rate=0.1)
    found = federate(made("FedDyn", api, alpha=1.0), clients, 2, [np.zeros(1)], 60)
    assert found[0] == pytest.approx(3)


@both_apis
@pytest.mark.parametrize("name", ["FedAvg", "Scaffold"])
@pytest.mark.parametrize("loop", ["ours", "theirs"])
def test_personal_tensors_stay_in_the_context_in_a_users_app(api, name, loop):
    began, ended, contexts = {0: [], 1: []}, {0: [], 1: []}, {}

    class Watched(TorchClient):
        def fit(self, parameters, config):
            hook = self.model.register_forward_pre_hook(
                lambda m, _: began[self.i].append(m[4].bias.tolist()) or hook.remove()
            )
            if loop == "ours":
                reply = super().fit(parameters, config)
            else:
                optimizer, (x, y) = (
                    torch.optim.SGD(self.model.parameters(), 0.1),
                    self.train_data[:],
                )
                given = parameters, config
                with local_training(self.model, optimizer, given, self.context, "head") as training:
                    nn.functional.cross_entropy(self.model(x), y).backward()
                    optimizer.step()
                reply = training.reply(len(y))
            ended[self.i].append(self.model[4].bias.tolist())
            assert not any(np.array_equal(array, ended[self.i][-1]) for array in reply[0])
            return reply

    def client(i, context):
        one = Watched(Blobs().model(), blobs(20, i), context=context, personal="head")
        one.i, contexts[i] = i, context
        return one

    first = [t.numpy() for t in Blobs().model().state_dict().values()]
    last = federate(made(name, api), client, 2, first, 3)
    assert np.array_equal(last[-1], first[-1])
    assert not np.array_equal(last[0], first[0])
    for i in (0, 1):
        assert began[i] == [first[-1].tolist(), *ended[i][:-1]]
        load_personal(model := Blobs().model(), contexts[i])
        assert model[4].bias.tolist() == ended[i][-1]


def test_a_personal_head_with_an_optimizer_of_its_own_stays_too(tmp_path):
    model, store = Blobs().model(), DiskStore(tmp_path)
    sent = [t.numpy().copy() for t in model.state_dict().values()]
    body, head = (torch.optim.SGD(part.parameters(), 0.1) for part in (model[:4], model[4]))
    with local_training(model, body, (sent, {}), store, "head") as training:
        model(blobs(9, 0).tensors[0]).sum().backward()
        body.step(), head.step()
    assert np.array_equal(training.reply(9)[0][-1], sent[-1])
    load_personal(other := Blobs().model(), store)
    assert other[4].bias.tolist() == model[4].bias.tolist() != sent[-1].tolist()


def test_what_a_rule_keeps_lasts_through_a_round_in_which_it_does_not_look():
    class Seldom(LocalRule):
        name = "seldom"

        def reply(self, update):
            if self.config["round"] != 2:
                self.kept["n"] = self.kept.get("n", 0) + 1
                return {"update": np.full(1, -float(self.kept["n"]))}
            return {"update": 0 * update}

    class Counting(strategies.FedAvg):
        rule = "seldom"

        def instructions(self):
            self.state["round"] = self.state.get("round", 0) + 1
            return self.state

    assert quick(Bowls(), algorithm=Counting, num_clients=2, rounds=3).state_dict["x"] == 1 + 2


class Decaying(LocalRule):
    name = "decaying"

    def begin(self):
        self.kept["visits"] = np.append(self.kept.get("visits", []), 1).reshape(1, -1)

    def loss_term(self, step):
        weights = sum((p**2).sum() for p in self.model.parameters())
        return 0.05 * weights + 0.1 * self.kept["visits"].size * (step.output**2).mean()


class Decayed(strategies.FedAvg):
    rule = "decaying"


def test_a_users_rule_adds_to_the_loss_and_keeps_state_of_any_shape():
    x = 0.0
    for visit in (1, 2, 3):
        x -= 0.01 * (x - 4 + 0.1 * x + 0.2 * visit * x)

    class Headed(Bowls):
        def model(self):
            model = nn.Linear(1, 1, dtype=torch.float64)
            nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
            return model

        def forward(self, model, inputs):
            return model(inputs.double())[:, 0]

    found = quick(Headed([(1, 4)], (1,)), algorithm=Decayed, num_clients=1, rounds=3)
    assert found.state_dict["bias"].item() == pytest.approx(x, rel=1e-12)
    fast, plain = (
        simulate(algorithm=Decayed, rounds=2, local_epochs=1, kernels=on, progress=False)
        for on in (True, False)
    )
    assert fast.state_dict["1.weight"] == pytest.approx(plain.state_dict["1.weight"], abs=1e-5)
