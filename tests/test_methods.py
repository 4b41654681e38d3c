"""Every built-in algorithm against its rule in NumPy, and every pair of choices across the axes."""

import csv
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Blobs, Bowls, by_messages, distance, followed, quick, same, without_times
from kits import deploy, sent
from samples import hospitals
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task, load_model, predict, simulate
from fedbloom.algorithms import ALGORITHMS
from fedbloom.algorithms.moon import Moon
from fedbloom.errors import RunFolderError, SettingsError

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
PERSONAL = ["fedbn", "fedper", "ditto", "local"]
SIZES, HELD, RATE, STEPS, ROUNDS = (6, 9, 14), 2, 0.05, 3, 3
OWN = {"fedbn": slice(9, 15), "fedper": slice(15, 19), "local": slice(0, 19)}


def examples(client):
    rng = np.random.default_rng(client)
    x = rng.normal(size=(SIZES[client] + HELD, 2))
    return x, x @ rng.normal(size=2) + client


class Lines(Task):
    def model(self):
        model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 1)).double()
        nn.utils.vector_to_parameters(torch.tensor(START), model.parameters())
        return model

    def train_data(self, client_id):
        return TensorDataset(*map(torch.tensor, examples(client_id)))

    def holdout_split(self, client_id):
        return np.split(np.arange(SIZES[client_id] + HELD), [SIZES[client_id]])

    def loss(self, output, target):
        return ((output[:, 0] - target) ** 2).mean()


START = np.random.default_rng(0).normal(size=19) / 2


def features(w, x):
    h = x @ w[:6].reshape(3, 2).T + w[6:9]
    h = h - h.mean(1, keepdims=True)
    return h / np.sqrt((h**2).mean(1, keepdims=True) + 1e-5) * w[9:12] + w[12:15]


def error(w, x, y):
    return ((features(w, x) @ w[15:18] + w[18] - y) ** 2).mean()


def gradient(function, w):
    """By the complex step, which is exact to rounding."""
    return np.array([function(w + 1e-30j * unit).imag / 1e-30 for unit in np.eye(len(w))])


def descended(w, loss):
    """The last point, and the mean of the gradients."""
    gradients = []
    for _ in range(STEPS):
        gradients.append(gradient(loss, w))
        w = w - RATE * gradients[-1]
    return w, np.mean(gradients, 0)


def cosine(a, b):
    return (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))


def by_hand(algorithm, optimizer=None):
    """The global model, and each client's own."""
    data = [[part[:-HELD] for part in examples(client)] for client in range(3)]
    if algorithm == "pooled":
        data = [[*map(np.concatenate, zip(*data, strict=True))]]
    q = np.array([len(y) for _, y in data]) / sum(SIZES)
    optimizer, mine = optimizer or algorithm.removeprefix("fed"), OWN.get(algorithm, slice(0))
    x, m, v, state, own = START, 0, 1e-6, np.zeros((len(data), 19)), [START] * len(data)
    for round_ in range(ROUNDS):
        c, updates = q @ state, []
        for i, (inputs, targets) in enumerate(data):

            def loss(w, i=i, x=x, c=c, inputs=inputs, targets=targets, kind=algorithm, r=round_):
                z, z_p, z_g = (features(each, inputs) for each in (w, own[i], x))
                return error(w, inputs, targets) + {
                    "fedprox": 0.01 / 2 * ((w - x) ** 2).sum(),
                    "twin": 0.1 / 2 * ((w - x) ** 2).sum(),
                    "scaffold": (c - state[i]) @ w,
                    "feddyn": 0.01 / 2 * ((w - x) ** 2).sum() - state[i] @ w,
                    "moon": np.log(1 + np.exp((cosine(z, z_p) - cosine(z, z_g)) / 0.5)).mean(),
                }.get(kind, 0)

            start = x.copy()
            start[mine] = own[i][mine]
            y, mean = descended(start, loss)
            twin = algorithm == "ditto"
            own[i] = descended(own[i], lambda w, f=loss: f(w, kind="twin"))[0] if twin else y
            updates.append(x - y)
            state[i] = mean - c + state[i] if algorithm == "scaffold" else state[i] + 0.01 * (x - y)
        d = q @ updates + (q @ state / 0.01 if algorithm == "feddyn" else 0)
        d[mine] = 0
        if optimizer == "adagrad":
            v = v + d**2
            d = 0.1 * d / (np.sqrt(v) + 1e-3)
        elif optimizer in ("adam", "yogi"):
            v = v - 0.01 * (v - d**2 if optimizer == "adam" else d**2 * np.sign(v - d**2))
            m = 0.9 * m + 0.1 * d
            d = 0.01 * m / (np.sqrt(v) + 1e-3)
        x = x - d
    for w in own if algorithm in OWN else ():
        w[:] = np.concatenate([x[: mine.start], w[mine], x[mine.stop :]])
    return x, own if algorithm in PERSONAL else [x] * 3


def lines(**settings):
    plain = {"learning_rate": RATE, "momentum": 0, "local_epochs": STEPS, "batch_size": 99}
    return quick(Lines, num_clients=3, rounds=ROUNDS, fraction_evaluate=1, **plain | settings)


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


@every_algorithm
def test_it_follows_its_rule_and_is_scored_with_each_clients_own_model(algorithm):
    result, (_, own) = lines(algorithm=algorithm), by_hand(algorithm)
    for client, expected in enumerate(own):
        model = load_model(result.folder, client=client if algorithm in PERSONAL else None)
        assert vector(model) == pytest.approx(expected, abs=1e-9)
    losses = [error(w, *(part[-HELD:] for part in examples(i))) for i, w in enumerate(own)]
    assert result.history[-1]["client-loss"] == pytest.approx(np.mean(losses))


@pytest.mark.parametrize("optimizer", ["adam", "yogi", "adagrad"])
def test_a_server_optimizer_takes_scaffolds_step_at_its_own_rate(optimizer):
    result = lines(algorithm="scaffold", server_optimizer=optimizer)
    expected, _ = by_hand("scaffold", optimizer)
    assert vector(load_model(result.folder)) == pytest.approx(expected, abs=1e-9)


def models(folder):
    found = {path.name: torch.load(path) for path in Path(folder).rglob("*.pt")}
    return {(file, name): t for file, state in found.items() for name, t in state.items()}


@every_algorithm
def test_it_resumes_to_the_bit_and_is_the_same_by_flowers_messages(algorithm, monkeypatch):
    settings = {"algorithm": algorithm, "fraction_train": 0.75, "rounds": 4}
    whole = quick(**settings)

    def power_cut(event, _):
        if event.get("row", {}).get("round") == 2:
            shutil.copy("cut/checkpoint/state.npz", "kept.npz")
        elif "row" in event and Path("kept.npz").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        followed(
            power_cut,
            task=Blobs,
            local_epochs=1,
            num_clients=4,
            batch_size=8,
            out="cut",
            **settings,
        )
    shutil.copy("kept.npz", "cut/checkpoint/state.npz")  # the clients are a round ahead of it
    resumed = simulate(resume="cut", task=Blobs, progress=False)
    assert same(models(resumed.folder), models(whole.folder))
    assert without_times(resumed.history) == without_times(whole.history)
    by_messages(monkeypatch, nodes=2)
    assert distance(models(quick(**settings).folder), models(whole.folder)) < 1e-6


class Awkward(nn.Module):
    """Tied, frozen and unused parameters, an integer buffer, and a norm that is not named so."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.fixed = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.b.weight, self.unused = self.a.weight, nn.Parameter(torch.ones(2))
        self.fixed.requires_grad_(False)
        self.steady, self.bn_lookalike = nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x):
        return self.bn_lookalike(self.steady(self.b(self.a(self.fixed(x)).relu()) + x))


class AwkwardBlobs(Blobs):
    def model(self):
        return Awkward()


@every_algorithm
def test_it_trains_an_awkward_model(algorithm):
    result = quick(AwkwardBlobs, algorithm=algorithm, rounds=5, learning_rate=0.05)
    assert result.history[-1]["train-loss"] < result.history[0]["train-loss"]
    model = load_model(result.folder, client=1 if algorithm in PERSONAL else None)
    assert model.unused.tolist() == [1, 1]
    assert (model.steady.running_var > 0).all()
    if algorithm == "fedbn":
        own = torch.load(result.folder / "personal/1.pt")
        assert {name.partition(".")[0] for name in own} == {"steady"}
        assert len(own) == 5
        assert own.keys().isdisjoint(result.state_dict)


@pytest.mark.parametrize("algorithm", ["moon", "fedper", "ditto", "local", "feddyn", "pooled"])
@pytest.mark.parametrize("model", ["mlp", "lenet"])
def test_the_kernels_change_only_the_rounding(algorithm, model):
    settings = {"algorithm": algorithm, "model": model, "rounds": 2, "local_epochs": 1}
    settings |= {"num_clients": 3, "batch_size": 128, "learning_rate": 0.05, "progress": False}
    fast, plain = (simulate(kernels=on, **settings).folder for on in (True, False))
    assert distance(models(fast), models(plain)) < 1e-5


AXES = [
    [{"algorithm": name} for name in ALGORITHMS],
    [{"server_optimizer": name} for name in ("adam", "yogi", "adagrad")],
    [{"personal": name} for name in ("norm", "head", "all", "0")],
    [
        {"aggregation": n, "tolerate": 1}
        for n in ("median", "trimmed-mean", "krum", "geometric-median")
    ],
    [{"attack": name, "attackers": 1} for name in ("sign-flip", "label-flip", "alie", "ipm")],
    [{"secure_aggregation": True}],
    [{"dp_level": n, "dp_clip_norm": 1, "dp_noise_multiplier": 1} for n in ("client", "example")],
]


class Normed(Blobs):
    def model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3))


@pytest.mark.parametrize(("first", "second"), itertools.combinations(range(len(AXES)), 2))
def test_every_pair_of_choices_trains_or_is_refused_before_round_1(first, second):
    class EndedError(Exception):
        pass

    def listen(event, _):
        events.append(event)
        if event.get("row", {}).get("round") == 2:
            raise EndedError  # the plots would take most of the time

    for a, b in itertools.product(AXES[first], AXES[second]):
        events = []
        with pytest.raises((SettingsError, EndedError)) as end:
            followed(listen, task=Normed, rounds=2, local_epochs=1, batch_size=64, **a | b)
        if end.type is SettingsError:
            assert not events
            assert "cannot run with" in str(end.value) or "nothing to share" in str(end.value)
        else:
            assert not [e for e in events if "left out" in e.get("note", "")], (a, b)
            assert events[-1]["row"].get("clients", 1), (a, b)


def test_feddyn_reaches_the_exact_optimum_though_each_round_has_part_of_the_clients():
    bowls, counts = [(1, 0), (3, 4), (2, -1), (1, 5)], (1, 2, 3, 4)
    best = sum(n * a * b for n, (a, b) in zip(counts, bowls, strict=True)) / 17
    settings = {"algorithm": "feddyn", "algorithm_options": "alpha = 1", "fraction_train": 0.5}
    settings |= {"rounds": 150, "local_epochs": 10, "learning_rate": 0.2, "momentum": 0}
    found = quick(Bowls(bowls, counts), **settings).state_dict["x"].item()
    assert found == pytest.approx(best, abs=1e-6)


def test_moons_term_is_nothing_on_a_first_visit_and_no_part_of_the_loss():
    moon, plain = lines(algorithm="moon", local_epochs=1), lines(local_epochs=1)
    losses = [[row["train-loss"] for row in run.history] for run in (moon, plain)]
    assert losses[0][:2] == pytest.approx(losses[1][:2])
    assert losses[0][2] != pytest.approx(losses[1][2])


def test_ditto_leaves_fedavg_as_it_is_and_without_mu_equals_local():
    some = {"fraction_train": 0.5, "rounds": 4}
    ditto = quick(algorithm="ditto", algorithm_options="mu = 0", **some)
    assert same(ditto.state_dict, quick(fraction_evaluate=1, **some).state_dict)
    alone = quick(algorithm="local", **some)
    assert [r["client-loss"] for r in ditto.history] == [r["client-loss"] for r in alone.history]
    assert same(models(ditto.folder / "personal"), models(alone.folder / "personal"))
    assert alone.history[-1]["accuracy"] is None


def test_an_adaptive_optimizer_leaves_the_statistics_to_the_mean():
    adam, plain = (quick(algorithm=name, rounds=1).state_dict for name in ("fedadam", "fedavg"))
    assert torch.equal(adam["1.running_var"], plain["1.running_var"])
    assert not torch.equal(adam["1.weight"], plain["1.weight"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "fedbn"}, "no normalisation layer"),
        ({"algorithm": "moon", "model": "logistic"}, "nothing before that trains"),
        ({"algorithm": "local", "personal": "head"}, "it is fedavg with 'all'"),
        ({"personal": "haed"}, "Did you mean 'head'"),
        ({"algorithm": "moon", "algorithm_options": "temperature = 0"}, "must be above 0"),
        ({"algorithm": "fedadam", "algorithm_options": "beta2 = 1"}, "beta2 must be from 0"),
        ({"aggregation": "median"}, "needs tolerate"),
        ({"aggregation": "krum", "tolerate": 2}, "needs 7 clients a round, and there are 5"),
        ({"attack": "ipm"}, "needs attackers"),
        ({"attack": "ipm", "attackers": 5}, "fewer than the 5 clients"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        simulate(**settings)
    assert not Path("runs").exists()


@pytest.mark.parametrize("lost", ["own/*.npz", "*.npz"])
def test_one_clients_lost_state_leaves_the_others_personal_tensors(lost):
    settings = {"algorithm": "scaffold", "personal": "head", "learning_rate": 0.1}
    folder = quick(**settings, rounds=3).folder
    before = models(folder / "personal")
    for path in (folder / "checkpoint/clients/0").glob(lost):
        path.unlink()
    simulate(resume=folder, task=Blobs, rounds=4, progress=False)
    assert ("states are reset" in (folder / "run.log").read_text()) == (lost == "*.npz")
    assert ("begins it anew" in (folder / "run.log").read_text()) == (lost != "*.npz")
    undisturbed, after = models(quick(**settings, rounds=4).folder), models(folder)
    for client in (1, 2, 3):
        key = f"{client}.pt", "4.weight"
        assert torch.equal(after[key], undisturbed[key])
        assert not torch.equal(after[key], before[key])


def test_predict_asks_for_a_client_by_name_and_needs_no_checkpoint(cli):
    hospitals()
    folder = simulate(dataset="hospitals", algorithm="fedper", rounds=2, progress=False).folder
    shutil.rmtree(folder / "checkpoint")
    assert "--client, to: north, south, west." in cli("predict", folder, "hospitals/north.csv")[2]
    assert "'north'?" in cli("predict", folder, "hospitals/north.csv", "--client", "nort")[2]
    north, again, west = (
        predict(folder, "hospitals/north.csv", client=c).probabilities for c in ("north", 0, "west")
    )
    assert (north == again).all()
    assert (north != west).any()


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "ditto"},
        {"algorithm": "local"},
        {"algorithm": "moon", "server_optimizer": "yogi"},
        {"algorithm": "feddyn", "personal": "head"},
        {"aggregation": "median", "tolerate": 1},
    ],
)
def test_sites_end_with_their_simulations_models(init, options):
    given = [f"--{k.replace('_', '-')}={v}" for k, v in options.items()]
    init(*given, *["--no-secure-aggregation"] * ("tolerate" in options), sites=hospitals())
    deploy(out="run")
    like = {"rounds": 3, "fraction_evaluate": 1, "test_fraction": 0, "progress": False}
    folder = simulate(dataset="hospitals", **like, **options).folder
    personal = (folder / "personal").exists()
    (results,) = Path("kit/south/results").iterdir()
    expected = load_model(folder, client="south" if personal else None)
    assert distance(load_model(results).state_dict(), expected.state_dict()) < 1e-5
    if personal and options != {"algorithm": "ditto"}:
        with pytest.raises(RunFolderError, match="Each site has its own model"):
            load_model("run", client="south")
    if options == {"algorithm": "local"}:  # only the masked loss leaves
        assert max(line["bytes"] for line in sent("south") if line["kind"] == "train") < 2000


def test_a_comparison_with_personal_models_scores_all_on_the_same_examples(cli):
    options = ["--algorithms", "fedavg,local,ditto", "--seeds", 0, "--rounds", 2, "--out", "c"]
    assert cli("compare", *options, "--algorithm-options", "mu = 0")[0] == 0
    table = csv.DictReader(Path("c/summary.csv").read_text(encoding="utf-8-sig").splitlines())
    fedavg, local, ditto = (float(row["final-accuracy"]) for row in table)
    assert fedavg == simulate(rounds=2, fraction_evaluate=1).history[-1]["client-accuracy"]
    assert local == ditto


def test_a_twin_and_a_rule_keep_their_state_side_by_side():
    class Both(Moon):
        twin = "Ditto"

    result = quick(algorithm=Both, rounds=3)
    assert same(
        result.state_dict, quick(algorithm="moon", rounds=3, fraction_evaluate=1).state_dict
    )
    assert len([*(result.folder / "personal").iterdir()]) == 4


def test_personal_tensors_that_are_all_frozen_are_refused():
    with pytest.raises(SettingsError, match="all of that is frozen"):
        quick(AwkwardBlobs, personal="fixed")


@pytest.mark.parametrize("algorithm", ["fedper", "moon"])
def test_a_layer_that_is_only_declared_last_is_not_taken_for_the_head(algorithm):
    class HeadFirst(Blobs):
        def model(self):
            return nn.ModuleDict({"out": nn.Linear(8, 3), "body": nn.Linear(4, 8)})

        def forward(self, model, inputs):
            return model["out"](model["body"](inputs).relu())

    with pytest.raises(SettingsError, match="the output comes from 'out'"):
        quick(HeadFirst, algorithm=algorithm)


def test_a_clients_name_comes_before_its_id():
    hospitals()
    for number, path in enumerate(sorted(Path("hospitals").iterdir()), 1):
        path.rename(path.with_stem(str(number)))
    folder = simulate(dataset="hospitals", algorithm="local", rounds=1, progress=False).folder
    assert same(load_model(folder, client=1).state_dict(), torch.load(folder / "personal/0.pt"))


def test_a_kit_refuses_what_only_a_simulation_can_do(cli):
    init = ["deploy", "init", "kit", "--host", "h", "--sites", "a,b,c"]
    assert "simulate it" in cli(*init, "--algorithm", "pooled")[2]
    Path("c.toml").write_text("attack = 'ipm'\nattackers = 1")
    assert "attack" in cli(*init, "--config", "c.toml")[2]
    assert not Path("kit").exists()


def test_no_algorithms_file_is_longer_than_80_lines():
    root = Path(__file__).parents[1]
    files = {root / f"{r.partition(':')[0].replace('.', '/')}.py" for r in ALGORITHMS.values()}
    assert max(len(path.read_text().splitlines()) for path in files) <= 80
