import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import CLASSES, Bowls, Q, distance, federate, quick, strategy
from flwr.app import Context, RecordDict

from fedbloom import simulate
from fedbloom.engines.local import LocalGrid

ROOT = Path(__file__).parents[1]
APPS = ["message-api", "classic-api"]


# Takes chance out of an app, and gives its nodes unequal steps, without which FedNova is FedAvg.
REPEATABLE = """
def make_model(usual=make_model):
    model, generator = usual(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -0.1, 0.1, generator)
    return model

def make_loader(node_config, usual=make_loader):
    return DataLoader(usual(node_config).dataset, [16, 24][node_config["partition-id"]])

def score(model, usual=globals().get("accuracy") or test):
    print(f"biases {list(model.parameters())[-1].tolist()[:3]}")
    return usual(model)

accuracy = test = score
"""


def moved(app, name):
    """A copy of the example, changed as the docs say. Without a name it keeps Flower's FedAvg."""
    folder = Path(shutil.copytree(ROOT / "examples" / app, f"{app}-{name}")).absolute()
    (server,), (task,) = folder.glob("*/server_app.py"), folder.glob("*/task.py")
    task.write_text(task.read_text() + REPEATABLE)
    if name:
        subprocess.run(["git", "apply", "scaffold.patch"], cwd=folder, check=True)
        text = server.read_text().replace("Scaffold", name)
        server.write_text(text.replace("FedProx(", "FedProx(proximal_mu=0.1, "))
    return folder


@pytest.fixture
def in_process(capsys, monkeypatch):
    def run(folder, rounds=10):
        package = next(folder.glob("*_app")).name
        monkeypatch.syspath_prepend(folder)
        torch.manual_seed(0)
        server, client = (
            importlib.import_module(f"{package}.{side}_app").app for side in ("server", "client")
        )
        server(LocalGrid(client, 2), Context(1, 1, {}, RecordDict(), {"num-server-rounds": rounds}))
        for name in [name for name in sys.modules if name.startswith(package)]:
            del sys.modules[name]
        return capsys.readouterr().out

    return run


def gap(one, other):
    """Between the last models of two runs."""
    a, b = (json.loads(re.findall(r"biases (\[.*?\])", output)[-1]) for output in (one, other))
    return np.abs(np.subtract(a, b)).max()


def last_accuracy(output):
    return float(re.findall(r"accuracy (\d\.\d+)", output)[-1])


@pytest.mark.parametrize("app", APPS)
def test_the_move_is_small_and_in_the_docs(app):
    patch = (ROOT / "examples" / app / "scaffold.patch").read_text()
    assert len(re.findall(r"(?m)^\+(?!\+\+)", patch)) == 6
    assert patch.count("+++") == 2
    assert "six new or changed lines in two files" in (ROOT / "README.md").read_text()
    assert "task.py" not in patch  # where the training loop is
    assert patch in (ROOT / "docs/existing-apps.md").read_text()


@pytest.mark.parametrize("app", APPS)
def test_each_app_learns_as_it_is_and_with_every_algorithm(app, in_process):
    flowers = in_process(moved(app, None))
    # Each node of the digits app has half of the classes, so one alone stays near 50%.
    assert last_accuracy(flowers) > 0.75
    for name in CLASSES.values():
        output = in_process(moved(app, name))
        assert last_accuracy(output) > 0.75, name
        assert gap(output, flowers) < 1e-5 if name == "FedAvg" else gap(output, flowers) > 1e-3, (
            name
        )


@pytest.mark.parametrize("app", APPS)
def test_each_app_runs_scaffold_through_flwr_run(app, flwr_run, in_process):
    output = flwr_run(folder := moved(app, "Scaffold"))
    assert output.count("Accepted 2 of 2 replies") == 10
    assert gap(output, in_process(folder)) < 1e-5
    assert gap(output, in_process(moved(app, None))) > 1e-3


def test_keras_trains_under_fedavg(in_process):
    assert last_accuracy(in_process(ROOT / "examples/keras", rounds=4)) > 0.75


def test_a_new_app_runs_at_once_with_an_algorithm_of_its_own(cli, flwr_run, tmp_path):
    assert cli("new", "my-app")[0] == 0
    shutil.copy(ROOT / "tests/fixtures/released-algorithms/feddyn.py", "my-app")
    config = 'algorithm="feddyn:FedDyn" algorithm-options="alpha=0.1" num-server-rounds=4'
    output = flwr_run(tmp_path / "my-app", f'{config} out="{tmp_path}/run"')
    assert float(re.search(r"Finished 4 rounds.* accuracy ([\d.]+)%", output)[1]) > 75
    assert "state/g-sum" in np.load(tmp_path / "run/checkpoint/state.npz")
    assert "not empty" in cli("new", "my-app")[2]
    assert "letters, digits and hyphens" in cli("new", "my_app")[2]


def example_run(name, rounds, options, **settings):
    sys.path[:0] = (
        str(ROOT / "examples/algorithms"),
        str(ROOT / "tests/fixtures/released-algorithms"),
    )
    settings |= {"algorithm": name if ":" in name else f"{name.lower()}:{name}"}
    settings |= {"algorithm_options": options}
    return quick(Bowls(), num_clients=2, momentum=0, rounds=rounds, **settings).state_dict["x"]


def test_fedams_follows_its_paper():
    x, m, v, most = 0.0, 0.0, 0.0, 1e-6
    for _ in range(5):
        delta = np.mean([-0.01 * a * (x - b) for a, b in Q])
        m, v = 0.9 * m + 0.1 * delta, 0.99 * v + 0.01 * delta**2
        x += 0.01 * m / np.sqrt(most := max(most, v))
    assert example_run("FedAMS", 5, "").item() == pytest.approx(x, rel=1e-9)


def test_centred_clipping_bounds_each_clients_pull():
    found = example_run("clipping:CentredClipping", 1, "radius = 0.1")  # of 0 and 0.12
    assert found.item() == pytest.approx(0.05)


def test_fedntd_is_fedavg_until_a_client_has_left_the_global_model():
    sys.path.insert(0, str(ROOT / "examples/algorithms"))
    for epochs in (1, 3):
        settings = {"rounds": 2, "local_epochs": epochs, "batch_size": 999, "learning_rate": 0.5}
        ours, plain = (
            simulate(algorithm=name, **settings).state_dict for name in ("fedntd:FedNTD", "fedavg")
        )
        assert (distance(ours, plain) < 1e-6) == (epochs == 1)


def test_the_released_example_of_fedadam_follows_its_paper():
    x, m, v = 0.0, 0.0, 1e-3**2
    for _ in range(5):
        delta = np.mean([-0.01 * a * (x - b) for a, b in Q])
        m, v = 0.9 * m + 0.1 * delta, 0.99 * v + 0.01 * delta**2
        x += 0.3 * m / (np.sqrt(v) + 1e-3)
    assert example_run("FedAdam", 5, "eta = 0.3").item() == pytest.approx(x, rel=1e-9)


def test_the_released_example_of_feddyn_follows_its_paper():
    (a, b), alpha = np.array(Q, float).T, 2.0
    x, h, g = 0.0, 0.0, np.zeros(2)
    for _ in range(4):
        y = (a * b + g + alpha * x) / (a + alpha)  # each client's exact minimum
        g -= alpha * (y - x)
        h -= alpha * np.mean(y - x)
        x = y.mean() - h / alpha
    found = example_run("FedDyn", 4, {"alpha": alpha}, local_epochs=40, learning_rate=0.2)
    assert found.item() == pytest.approx(x, rel=1e-9)


def test_the_client_on_the_wire_page_reaches_the_optimum():
    page = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/wire.md").read_text(), re.S)[1], page)

    def client(i, context):
        return page["NumPyScaffold"](lambda y: Q[i][0] * (y - Q[i][1]), 1, context)

    assert federate(strategy("scaffold", "classic"), client, 2, [np.zeros(1)], 100)[
        0
    ] == pytest.approx(3)
