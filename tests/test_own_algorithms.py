"""A user's algorithm runs as it is written, or is refused with the reason."""

import re
import runpy
import sys
import threading
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from federations import APIS, Bowls, Fixed, bowl_clients, by_messages, federate, quick, same
from flwr.serverapp.strategy import FedMedian

from fedbloom import simulate
from fedbloom.algorithms import rule as rules
from fedbloom.clients import LocalRule
from fedbloom.errors import ProtocolError, SettingsError
from fedbloom.strategies import FedAvg, FedProx, Scaffold, classic

ROOT = Path(__file__).parents[1]
CENTRES = [1, 2, 3, 10]  # their mean is 4, and their median 2.5


@pytest.fixture(autouse=True)
def no_rule_outlives_its_test(monkeypatch):
    rules.rule_named("fedavg")  # which imports the built-in ones
    monkeypatch.setattr(rules, "_DEFINED", dict(rules._DEFINED))


def run(algorithm, **settings):
    """One step at rate 1 takes each client to its centre, so x is 4 after a round of FedAvg."""
    settings = {"rounds": 1, "learning_rate": 1, "momentum": 0} | settings
    return quick(Bowls([(1, c) for c in CENTRES], [1] * 4), algorithm=algorithm, **settings)


def x(algorithm, **settings):
    return run(algorithm, **settings).state_dict["x"].item()


@pytest.mark.parametrize(
    ("method", "hook"),
    [
        ("aggregate_train", "combine_updates"),
        ("aggregate_fit", "combine_updates"),
        ("configure_train", "instructions"),
        ("aggregate_evaluate", "Task.metrics"),
        ("configure_evaluate", "fraction-evaluate"),
        ("start", "the settings"),
    ],
)
def test_a_method_of_flowers_is_refused_with_the_hook_to_use(method, hook):
    parent = type("Parent", (Scaffold,), {method: lambda *_: None})
    patched = FedAvg()
    setattr(patched, method, print)
    for algorithm in (type("Child", (parent,), {}), patched):
        with pytest.raises(SettingsError, match=f"Flower's {method}.*{hook}"):
            run(algorithm)
    with pytest.raises(SettingsError, match=f"Flower's {method}.*{hook}"):
        type("Classic", (classic.FedAvg,), {"algorithm": parent})()
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "algorithm", [FedMedian, FedMedian(), classic.Scaffold, type("Mix", (FedAvg, FedMedian), {})]
)
def test_a_strategy_of_another_kind_is_pointed_to_our_hooks(algorithm):
    with pytest.raises(SettingsError, match="combine_updates"):
        run(algorithm)


def test_our_hook_on_a_classic_strategy_is_refused():
    with pytest.raises(SettingsError, match="server_step would never be called"):
        type("Mine", (classic.FedAvg,), {"server_step": lambda self, mean: 0})()


class Halved(FedAvg):
    def __init__(self, **options):
        super().__init__(fraction_train=0.5, fraction_evaluate=0.0, **options)


def test_flowers_sampling_options_are_refused_unless_the_settings_say_the_same():
    for algorithm, options in [
        ("fedavg", "fraction_train = 0.5"),
        ("fedbloom.strategies:FedAvg", "fraction_train = 0.5"),
        (Halved, ""),
        (type("Q", (type("P", (FedAvg,), {"fraction_train": 0.5}),), {}), ""),
        (FedAvg(min_train_nodes=3), ""),
    ]:
        with pytest.raises(SettingsError, match="Use the setting fraction-train"):
            run(algorithm, algorithm_options=options)
    assert run(Halved, fraction_train=0.5).history[0]["clients"] == 2


class Median(FedAvg):
    def combine_updates(self, updates, weights):
        return np.median(updates, axis=0)


@pytest.mark.parametrize("nodes", [None, 1, 3])
def test_a_median_sees_every_clients_update_in_a_simulation(nodes, monkeypatch):
    if nodes:
        by_messages(monkeypatch, nodes=nodes)
    assert (x(Median), x(Median, server_learning_rate=2)) == (2.5, 5)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("plain", [False, True])
def test_and_in_a_users_app(api, plain):
    kind = Median if api == "message" else type("M", (classic.FedAvg,), {"algorithm": Median})
    ours = bowl_clients([(1, c) for c in CENTRES], [1] * 4, learning_rate=1)
    clients = (lambda i, _: Fixed([[float(CENTRES[i])]], 1)) if plain else ours
    assert federate(kind(fraction_evaluate=0.0, buffers=[]), clients, 4, [np.zeros(1)], 1)[0] == 2.5


def test_updates_come_in_the_clients_order_with_their_weights():
    class Last(FedAvg):
        def combine_updates(self, updates, weights):
            return updates[-1] / weights[-1]

    settings = {"num_clients": 2, "rounds": 1, "learning_rate": 1}
    assert quick(Bowls([(1, 1), (1, 10)], [7, 5]), algorithm=Last, **settings).state_dict["x"] == 2


class Alone(FedAvg):
    excludes: ClassVar = {"stragglers": "it needs whole epochs"}


@pytest.mark.parametrize(
    ("algorithm", "settings", "reason"),
    [
        (Median, {"secure_aggregation": True}, "secure-aggregation: .* masks hide"),
        (Median, {"dp_clip_norm": 1, "dp_epsilon": 1}, "dp-clip-norm: the noise covers a sum"),
        (Alone, {"stragglers": 0.5}, "stragglers: it needs whole epochs"),
    ],
)
def test_what_a_part_excludes_is_refused_before_round_1(algorithm, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        run(algorithm, **settings)
    assert not Path("runs").exists()


def test_a_step_of_the_wrong_shape_is_explained():
    with pytest.raises(ProtocolError, match=r"step has shape \(4, 1\)"):
        run(type("Unreduced", (FedAvg,), {"combine_updates": lambda self, updates, _: updates}))


SCALED = """
from fedbloom.clients import LocalRule
from fedbloom.strategies import FedAvg, Scaffold

class Rule(LocalRule):
    name = "{name}"

    def reply(self, update):
        return {{"update": {factor} * update}}

class Mine(FedAvg):
    rule = "{name}"

class Heir(Scaffold):
    pass
"""


@pytest.mark.parametrize("name", ["twin", "scaffold", "fedavg"])
def test_each_algorithm_runs_the_rule_of_its_own_file(name):
    before = run("scaffold", rounds=3, learning_rate=0.3, local_epochs=2).state_dict
    for module, factor in (("doubled", 2), ("tripled", 3)):
        Path(f"{module}.py").write_text(SCALED.format(name=name, factor=factor))
    found = [x(a) for a in ("doubled:Mine", "tripled:Mine", "doubled:Mine", "fedavg")]
    assert found == [8, 12, 8, 4]
    assert same(run("scaffold", rounds=3, learning_rate=0.3, local_epochs=2).state_dict, before)


def test_a_name_that_could_mean_two_rules_is_an_error():
    Path("impostor.py").write_text(SCALED.format(name="scaffold", factor=2))
    clash = "ControlVariate and impostor:Rule have the same name, 'scaffold'"
    with pytest.raises(SettingsError, match=clash):
        run("impostor:Heir")
    with pytest.raises(ProtocolError, match=clash):  # in an app, the name is all that a client has
        bowl_clients([(1, 1)], [1])(0, None).fit([np.zeros(1)], {"fedbloom.rule": "scaffold"})


def test_a_function_that_makes_its_rule_anew_never_gets_another_calls():
    def make(factor):
        class Rule(LocalRule):
            name = "made"

            def reply(self, update):
                return {"update": factor * update}

        class Made(FedAvg):
            rule = "made"

        return Made

    first = make(2)
    assert (x(first), x(make(3))) == (8, 12)
    with pytest.raises(SettingsError, match="have the same name"):
        run(first)


def test_an_imported_rule_is_found_by_its_name_and_one_defined_again_replaces_it():
    Path("cells.py").write_text("".join(SCALED.format(name="far", factor=f) for f in (2, 3)))
    Path("user.py").write_text("import cells\nclass Mine(cells.FedAvg):\n    rule = 'far'\n")
    assert x("user:Mine") == 12


class InSignature(FedAvg):
    def __init__(self, server_learning_rate=0.01, **options):
        super().__init__(server_learning_rate=server_learning_rate, **options)


class InClass(FedAvg):
    server_learning_rate = 0.01


class InCall(FedAvg):
    def __init__(self, **options):
        super().__init__(server_learning_rate=0.01, **options)


class Afterwards(FedAvg):
    def __init__(self):
        super().__init__()
        self.server_learning_rate = 0.01


class UnderItsOwnName(FedAvg):
    def __init__(self, server_learning_rate=0.01, **options):
        super().__init__(**options)
        self.eta = server_learning_rate

    def server_step(self, mean):
        return self.eta * mean.update


@pytest.mark.parametrize(
    "algorithm", [InSignature, InClass, InCall, Afterwards, UnderItsOwnName, InClass()]
)
def test_an_algorithms_own_default_holds_unless_the_user_sets_another(algorithm):
    first = run(algorithm)
    assert first.state_dict["x"].item() == pytest.approx(0.04)
    assert tomllib.loads((first.folder / "config.toml").read_text())["server-learning-rate"] == 0.01
    longer = run(algorithm, resume=first.folder, rounds=2).state_dict["x"].item()
    assert longer == pytest.approx(4 * (1 - 0.99**2))
    assert [x(algorithm, server_learning_rate=rate) for rate in (1, 0.5)] == [4, 2]


def test_so_do_its_other_defaults():
    class Picky(FedProx):
        proximal_mu, server_momentum, weighting, quorum = 0.5, 0.25, "uniform", 1.0

    settings = {"num_clients": 2, "learning_rate": 0.5, "momentum": 0, "local_epochs": 2}
    result = quick(Bowls([(1, 0), (1, 8)], [7, 1]), algorithm=Picky, **settings)
    # Two steps cover 1/2 + (1/2 - 1/4) / 2 = 5/8 of the way to the centres' plain mean, 4.
    first = 5 / 8 * 4
    assert result.state_dict["x"].item() == first + 5 / 8 * (4 - first) + 0.25 * first
    assert tomllib.loads((result.folder / "config.toml").read_text())["quorum"] == 1


class Stepped(FedAvg):
    def __init__(self, eta=1.0, **options):
        super().__init__(**options)
        self.eta, self.state["rounds"] = eta, 0

    def server_step(self, mean):
        self.state["rounds"] += 1
        return self.eta / self.state["rounds"] * mean.update


def test_an_object_runs_as_it_was_made_each_time_and_its_folder_repeats_it(cli):
    mine, where = Stepped(0.5, server_learning_rate=0.5), {"num_clients": 2, "learning_rate": 1}
    for out in ("a", "b"):  # the bowls' mean gradient is 2 (x - 3)
        found = quick("federations:Bowls", algorithm=mine, rounds=1, out=out, **where)
        assert found.state_dict["x"].item() == 0.25 * 6
    assert cli("resume", "a", "--rounds", 2)[0] == 0
    again = simulate(resume="a", algorithm=mine, progress=False)
    assert again.state_dict["x"].item() == 1.5 + 0.125 * 3
    with pytest.raises(SettingsError, match=r"eta = 0\.5, but its algorithm has not"):
        simulate(resume="b", algorithm=Stepped(0.1), rounds=2)


def test_an_object_that_was_changed_is_not_taken_for_a_new_one():
    def made(pick, eta):
        algorithm = Picks(pick=pick)
        algorithm.eta = eta
        return algorithm

    class Picks(FedAvg):
        pick, eta = None, 1

        def combine_updates(self, updates, weights):
            return self.eta * self.pick(updates, 0)

    result = run(made(np.min, 0.5))
    assert result.state_dict["x"] == 5
    for other in (made(np.max, 0.5), made(np.min, 1)):
        with pytest.raises(SettingsError, match="but its algorithm has not"):
            run(other, resume=result.folder, rounds=2)
    assert x(made(np.min, 0.5), resume=result.folder, rounds=2) == 7.5


@dataclass
class Remembers(FedAvg):
    """Keeps numbers in `state`, and an array and a changed option in attributes."""

    decay: float = 0.5

    def instructions(self):
        return {"learning-rate": self.state.get("rate", 1.0)}

    def server_step(self, mean):
        self.state["rate"] = self.decay * self.state.get("rate", 1.0)
        self.server_learning_rate *= self.decay
        self.total = getattr(self, "total", 0) + mean.update
        return self.total


def test_what_an_algorithm_remembers_survives_a_resume():
    position, total = 0, 0
    for round_ in range(3):
        total += 0.5**round_ * (position - 4)
        position -= 0.5 ** (round_ + 1) * total
    folder = run(Remembers).folder
    assert [x(Remembers, resume=folder, rounds=r) for r in (2, 3)][-1] == position
    assert x(Remembers, rounds=3) == position


@pytest.mark.parametrize("name", ["combine_update", "server_steps", "before_step"])
def test_a_method_that_is_nearly_a_hook_is_refused(name):
    with pytest.raises(SettingsError, match=f"{name} is none of instructions, combine_updates"):
        run(type("Mine", (FedAvg,), {name: lambda *_: 0}))


def test_an_algorithm_that_changes_nothing_is_said_to():
    idle = run(type("Mine", (FedAvg,), {"aggregate": lambda *_: 0}))
    assert "it runs as FedAvg" in (idle.folder / "run.log").read_text()
    assert not (run(Median).folder / "run.log").exists()


def test_a_run_inside_a_run_changes_neither():
    class Nests(FedAvg):
        def server_step(self, mean):
            inner.append(x(Stepped(2.0)))
            return mean.update

    inner = []
    assert same(quick(algorithm=Nests, rounds=3).state_dict, quick(rounds=3).state_dict)
    assert inner == [8] * 3


def test_nor_do_runs_in_threads():
    found = {}

    def work(seed):
        found[seed] = quick(seed=seed, rounds=5).state_dict

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(same(found[seed], quick(seed=seed, rounds=5).state_dict) for seed in range(3))


def test_a_module_is_the_current_directorys_as_it_is_now(monkeypatch, tmp_path):
    path = list(sys.path)
    for folder, factor in (("a", 2), ("b", 3), ("b", 2.5)):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        Path("same_name.py").write_text(SCALED.format(name="mine", factor=factor))
        assert x("same_name:Mine") == 4 * factor
    assert sys.path == path


def test_the_code_on_the_page_for_algorithms_is_that_of_the_examples():
    page = (ROOT / "docs/adding-an-algorithm.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    files = [path.read_text() for path in (ROOT / "examples/algorithms").glob("*.py")]
    assert all(text in blocks for text in files)
    assert x(runpy.run_path(ROOT / "tests/fixtures/released-algorithms/median.py")["Median"]) == 2.5
