"""Privacy for one patient. The noise is the system's, so each bound is six deviations wide."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, blobs, distance, quick
from kits import deploy, edit, sent, station
from samples import hospitals, table
from scipy import stats
from test_privacy import Still
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task, jobs, simulate
from fedbloom.errors import DataError, QuorumError, SettingsError
from fedbloom.privacy import accounting, dpsgd

DP = {"dp_level": "example", "dp_clip_norm": 1, "dp_noise_multiplier": 1}
SILENT = DP | {"dp_noise_multiplier": 1e-12, "batch_size": 1000}  # all examples, and no noise
ONE = {"num_clients": 1, "rounds": 1, "learning_rate": 1, "momentum": 0}


class Hundred(Still):
    def train_data(self, client_id):
        return TensorDataset(torch.zeros(100, 200), torch.zeros(100, dtype=torch.long))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_noise_is_that_of_the_formula_under_every_algorithm(algorithm):
    """Each of 2 clients takes 10 steps of rate 1, each with noise 2 * 0.3 over a batch of 20."""
    settings = ONE | {"num_clients": 2, "batch_size": 20, "local_epochs": 2, "proximal_mu": 1e-9}
    noise = {"dp_clip_norm": 0.3, "dp_noise_multiplier": 2}
    model = quick(Hundred, algorithm=algorithm, **DP | noise, **settings).state_dict["weight"]
    expected = 2 * 0.3 / 20 * math.sqrt(10 / 2)
    assert model.std().item() == pytest.approx(expected, rel=0.03)
    assert stats.kstest(model.flatten().double() / expected, "norm").pvalue > 1e-9


class Layers(Task):
    """Nine examples of four patients. `kind` chooses what Opacus can do, or cannot."""

    def __init__(self, kind="plain"):
        self.kind, self.data = kind, blobs(9, 0)
        self.whose = np.array([7, 7, 7, 7, 3, 3, 5, 9, 9])
        if kind == "weights":
            self.loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 20.0]))

    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3))

    def forward(self, model, inputs):
        return model(inputs + inputs.mean(0) if self.kind == "mixing" else inputs)

    def train_data(self, client_id):
        return self.data

    def patients(self, client_id):
        return self.whose


@pytest.mark.parametrize("kind", ["plain", "weights", "mixing"])
def test_each_patients_own_gradient_is_clipped(kind, monkeypatch):
    task, used, opacus = Layers(kind), [], dpsgd._Gradients._opacus
    monkeypatch.setattr(dpsgd._Gradients, "_opacus", lambda self: used.append(1) or opacus(self))
    model, steps = task.model(), []
    for patient in np.unique(task.whose):
        inputs, targets = (part[task.whose == patient] for part in task.data.tensors)
        loss = task.loss(task.forward(model, inputs), targets)
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
        steps.append(gradient * min(1, 2 / gradient.norm()))
    assert min(step.norm() for step in steps) < 1.999 < max(step.norm() for step in steps)
    expected = nn.utils.parameters_to_vector(model.parameters()) - sum(steps) / 4
    found = quick(task, **SILENT | {"dp_clip_norm": 2}, **ONE).state_dict
    assert torch.cat([t.flatten() for t in found.values()]).tolist() == pytest.approx(
        expected.tolist(), abs=1e-5
    )
    assert len(used) == {"plain": 2, "weights": 0, "mixing": 1}[kind]  # a check, and the training


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_without_noise_or_clipping_each_algorithm_is_itself(algorithm):
    class Dense(Blobs):
        def model(self):
            return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))

    settings = {"algorithm": algorithm, "rounds": 3, "local_epochs": 4, "learning_rate": 0.1}
    private = quick(Dense, **SILENT | {"dp_clip_norm": 1000}, **settings)
    assert distance(private.state_dict, quick(Dense, batch_size=1000, **settings).state_dict) < 1e-5


def test_batches_are_poisson_samples_that_ignore_the_seed():
    def sizes():
        seen = []

        class Counted(Task):
            def model(self):
                return nn.Linear(4, 3)

            def train_data(self, client_id):
                return blobs(200, 0)

            def augment(self, inputs):
                seen.append(len(inputs))
                return inputs

        quick(Counted, **DP, **ONE | {"learning_rate": 0.01}, batch_size=40, local_epochs=80)
        return np.array(seen[-400:])

    first, second = sizes(), sizes()
    assert first.tolist() != second.tolist()
    assert first.mean() == pytest.approx(40, abs=6 * math.sqrt(32 / 400))
    assert first.var() == pytest.approx(200 * 0.2 * 0.8, rel=6 * math.sqrt(2 / 400))


def test_an_example_whose_gradient_is_not_finite_counts_as_zero():
    task = Layers()
    task.data.tensors[0][6] = math.inf
    assert all(t.isfinite().all() for t in quick(task, **DP, **ONE).state_dict.values())


def test_epsilon_is_that_of_the_gaussian_mechanism_when_every_patient_is_in_every_step():
    settings = {"dp_noise_multiplier": 5, "batch_size": 4, "local_epochs": 3, "num_clients": 1}
    for rounds, row in enumerate(quick(Layers(), **DP | settings).history, 1):
        mu, cdf = math.sqrt(3 * rounds) / 5, stats.norm.cdf

        def delta(eps, mu=mu, cdf=cdf):
            return cdf(mu / 2 - eps / mu) - math.exp(eps) * cdf(-mu / 2 - eps / mu)

        assert delta(row["epsilon"]) <= 1e-5 < delta(row["epsilon"] / 1.001)
        assert row["train-loss"] is None


def test_epsilon_under_sampling_agrees_with_opacus_own_accountant():
    from opacus.accountants import PRVAccountant

    other = PRVAccountant()
    other.history = [(1.3, 0.004, 3750)]
    ours = accounting.epsilon([accounting.Steps(0.004, 1.3, 3750)], 1e-5)
    assert ours == pytest.approx(other.get_epsilon(1e-5) - 0.01, abs=0.002)  # it adds its error


@pytest.mark.parametrize("clients", [3, 60])
def test_a_budget_is_spent_by_the_last_round_whatever_a_clients_size(clients):
    budget = {"dp_level": "example", "dp_clip_norm": 1, "dp_epsilon": 3}
    result = simulate(
        **budget, num_clients=clients, partition="iid", rounds=2, local_epochs=1, model="logistic"
    )
    assert result.history[0]["epsilon"] < 2.9 < 2.99 < result.history[1]["epsilon"] <= 3


def test_rows_of_one_patient_count_as_one():
    who = np.arange(200) // 10
    table("t.csv", patient_id=who, x=np.arange(200) / 7, label=who % 2)
    settings = {"batch_size": 5, "local_epochs": 1, "test_fraction": 0, **ONE}
    found = simulate(dataset="t.csv", **DP, **settings).history[-1]["epsilon"]
    assert found == accounting.epsilon([accounting.Steps(5 / 20, 1, 4)], 1e-5)


def test_batch_norm_is_refused():
    with pytest.raises(SettingsError, match="would escape clipping"):
        quick(Blobs, **DP)


@pytest.fixture
def private(init):
    kinds = "Sex = ['F', 'M'], Pain = ['none', 'mild', 'severe']"
    options = [
        "--dp-level=example",
        "--dp-clip-norm=1",
        "--dp-noise-multiplier=4",
        "--model=logistic",
    ]
    options += [
        "--classes=ill,well",
        f"--column-kinds={kinds}",
        "--local-epochs=1",
        "--batch-size=99",
    ]
    return lambda *more: init(*options, *more, sites=hospitals())


def ledger(name):
    return json.loads(Path("kit", name, "state/privacy.json").read_text())


def test_a_site_counts_all_its_work_over_runs_and_stops_at_its_budget(private):
    budget = 1.001 * accounting.epsilon([accounting.Steps(1, 4, 5)], 1e-5)  # five rounds
    private("--dp-budget", budget, "--algorithm", "scaffold")
    deploy()
    assert ledger("north") == [{"rate": 1, "multiplier": 4, "times": 3}]

    def power_cut(event):
        if "row" in event:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deploy(power_cut)
    with pytest.raises(QuorumError, match=r"has spent epsilon .* of its dp-budget"):
        deploy(num_server_rounds=5)
    assert ledger("west")[0]["times"] == 5


def test_work_whose_reply_is_lost_is_counted(private):
    private()

    def cut(message):
        if '"stage": "share"' in str(message):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        deploy(tamper=cut)
    assert ledger("south")[0]["times"] == 1


def test_nothing_but_what_the_plan_names_leaves_without_noise(private):
    private("--no-secure-aggregation")
    deploy()
    lines = sent("north")
    assert [line["kind"] for line in lines] == [
        "survey",
        "findings",
        "query",
        *["train"] * 3,
        "finish",
    ]
    assert not lines[0]["content"]["notes"]["classes"]
    told = {name: value for name, value in lines[1]["content"]["notes"].items() if value}
    assert told == {"count": 120, "patients": 72}
    assert {line["content"]["loss_sum"] for line in lines} == {0}
    edit("*/config.toml", dp_public=["examples"])
    with pytest.raises(DataError, match="columns would leave without noise"):
        deploy()


def test_a_schema_of_the_servers_choice_tells_nothing_of_the_records(private):
    """Neither by an error at a far value, nor by who counts as one patient, nor by the checksum."""
    private("--no-secure-aggregation")
    asked = []
    deploy(tamper=asked.append)
    findings, query = (
        next(m for m in asked if jobs.job_in(m).kind == k) for k in ("findings", "query")
    )
    north, schema = station("north"), jobs.job_in(query).data_schema

    def answer(message, run, **changes):
        job = json.loads((record := message.content.config_records[jobs.KEY])[jobs.KEY])
        record[jobs.KEY] = json.dumps(job | {"folder": run, "data_schema": schema | changes})
        return jobs.reply_in(north.answer(message, None).content.config_records[jobs.KEY]).notes

    assert answer(findings, 16 * "a", identifiers=["Chol"])["patients"] == 72
    count = len(schema["features"])
    assert "model" in answer(query, 16 * "b", log=False, mean=[0] * count, std=[1e-20] * count)
    assert "changed how the data is prepared" in answer(query, 16 * "b")["fatal"]


def test_a_kit_must_list_the_classes_or_call_them_public(cli):
    options = [
        "--host=h",
        "--sites=a,b",
        "--dp-level=example",
        "--dp-clip-norm=1",
        "--dp-epsilon=2",
    ]
    assert "list the classes" in cli("deploy", "init", "kit", *options)[2]
    assert cli("deploy", "init", "kit", *options, "--dp-public=examples,columns,classes")[0] == 0
    assert "dp-budget = 2" in Path("kit/a/site.toml").read_text()


def test_a_spent_budget_stops_the_check_and_a_new_run_before_round_1(private, cli):
    private("--dp-budget", 1.001 * accounting.epsilon([accounting.Steps(1, 4, 3)], 1e-5))
    deploy()
    assert "FIX  data: This site has spent" in cli("deploy", "check", "kit/north")[1]
    with pytest.raises(DataError, match=r"cannot start:\s+north: This site has spent"):
        deploy()
    assert ledger("north")[0]["times"] == 3


def test_the_check_finds_a_category_that_privacy_needs_declared(private, cli):
    private("--column-kinds=Sex = ['F', 'M']")
    assert re.search(r"FIX  data: .*'Pain'", cli("deploy", "check", "kit/north")[1])
