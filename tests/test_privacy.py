"""The noise comes from the operating system, so each bound here is six or more deviations wide."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Blobs, Bowls, followed, quick, same
from samples import POOLED, load, site_tables, table_rows, write
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task, simulate
from fedbloom.errors import SettingsError
from fedbloom.privacy import accounting, noise, words
from fedbloom.privacy.accounting import Steps
from fedbloom.privacy.masks import Party
from fedbloom.runs.checkpoint import Checkpoint

DP = {"dp_clip_norm": 1, "dp_noise_multiplier": 1}


class Still(Task):
    """40,000 parameters at zero that get no gradient, so the model is the noise."""

    def model(self):
        model = nn.Linear(200, 200, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def train_data(self, client_id):
        return TensorDataset(torch.zeros(3, 200), torch.zeros(3, dtype=torch.long))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "fedprox", "server_learning_rate": 50},
        {"secure_aggregation": True},
        {"fraction_train": 1e-9},  # nobody is sampled
    ],
)
def test_the_noise_has_the_deviation_of_the_formula(settings):
    settings = {"fraction_train": 0.5, "dp_clip_norm": 0.3, "dp_noise_multiplier": 2} | settings
    model = quick(Still, rounds=1, **settings).state_dict["weight"].double()
    expected = settings.get("server_learning_rate", 1) * 2 * 0.3 / (settings["fraction_train"] * 4)
    assert model.std().item() == pytest.approx(expected, rel=0.03)
    assert stats.kstest(model.flatten() / expected, "norm").pvalue > 1e-9


@pytest.mark.parametrize("masked", [False, True])
def test_whole_updates_are_clipped_and_weighted_equally(masked):
    class Plane(Bowls):
        def model(self):
            return (
                nn.Linear(1, 1).double().apply(lambda m: [p.data.zero_() for p in m.parameters()])
            )

        def train_data(self, client_id):
            count, pull = [(1, 100.0), (50, -0.1), (7, 0.0)][client_id]
            return TensorDataset(torch.full((count, 1), 0.75).double(), torch.full((count,), pull))

        def loss(self, output, target):
            return -(output[:, 0] * target).mean()

    # A step is pull * (0.75, 1), of norm 125 for the first client: that is cut to (0.6, 0.8).
    settings = {"num_clients": 3, "rounds": 1, "learning_rate": 1, "batch_size": 50}
    result = quick(
        Plane(), secure_aggregation=masked, dp_clip_norm=1, dp_noise_multiplier=1e-9, **settings
    )
    expected = [(0.6 - 0.075) / 3, (0.8 - 0.1) / 3]
    assert [v.item() for v in result.state_dict.values()] == pytest.approx(expected, abs=1e-7)


def test_the_server_sees_only_a_noised_sum_even_if_one_client_is_sampled(monkeypatch):
    seen, decode = [], words.FixedPoint.decode

    def watched(*args):
        seen.append((reply := decode(*args)).parts["update"])
        return reply

    monkeypatch.setattr(words.FixedPoint, "decode", watched)
    monkeypatch.setattr(noise, "poisson_sample", lambda *_: [2])
    quick(Still, rounds=1, secure_aggregation=True, dp_clip_norm=0.3, dp_noise_multiplier=2)
    assert seen[0].std() == pytest.approx(2 * 0.3, rel=0.03)


def test_the_server_adds_the_noise_of_a_node_that_drops_out(monkeypatch):
    masked = Party.masked

    def leaves(party, *args):
        return np.zeros(0) if party.number == 3 else masked(party, *args)

    monkeypatch.setattr(Party, "masked", leaves)
    model = quick(Still, rounds=1, secure_aggregation=True, **DP).state_dict["weight"]
    assert model.std().item() == pytest.approx(1 / 4, rel=0.03)


def test_the_accountant_is_the_tight_one():
    """Rényi's bound needs a multiplier of 1.08 for this budget, and PLD gives 0.58 for that."""
    assert accounting.multiplier_of_release_0_1(1, 1e-5, 0.01, 100) == pytest.approx(
        1.08, abs=0.001
    )
    assert accounting.epsilon([Steps(0.01, 1.08, 100)], 1e-5) == pytest.approx(0.58, abs=0.005)


@pytest.mark.parametrize("released", [False, True])
def test_a_stored_run_keeps_the_noise_that_it_began_with(released):
    def stop(event, _):
        if "row" in event:
            raise KeyboardInterrupt

    settings = {"task": Still, "num_clients": 4, "rounds": 2, "dp_clip_norm": 1, "dp_epsilon": 2}
    with pytest.raises(KeyboardInterrupt):
        followed(stop, **settings, out="run")
    saved = Checkpoint.load(path := Path("run/checkpoint/state.npz"))
    saved.server["noise-multiplier"] = np.array(9.0)
    if released:  # it stored none, and took the multiplier from Rényi's bound
        del saved.server["noise-multiplier"]
    saved.save(path)
    step = simulate(task=Still, resume="run").state_dict["weight"] - torch.tensor(
        saved.model["weight"]
    )
    expected = accounting.multiplier_of_release_0_1(2, 1e-5, 1, 2) if released else 9
    assert expected > 1.06 * accounting.multiplier_for(2, 1e-5, 1, 2)
    assert step.std().item() == pytest.approx(expected / 4, rel=0.03)


def test_sampling_is_poisson_and_ignores_the_seed():
    def cohorts():
        seen = []

        class Counted(Bowls):
            def augment(self, inputs):
                seen[-1] += len(inputs) == 1
                return inputs

        def listener(*_):
            seen.append(0)

        settings = {"task": Counted([(1, 0)] * 20, [1] * 20), "num_clients": 20, "local_epochs": 1}
        seen.append(0)
        followed(listener, **settings, **DP, fraction_train=0.3, rounds=60)
        return seen[-62:-2]

    first, second = cohorts(), cohorts()
    assert first != second
    assert np.mean(first + second) == pytest.approx(6, abs=6 * math.sqrt(20 * 0.3 * 0.7 / 120))
    assert len(set(first)) > 3


def test_the_same_seed_gives_other_noise():
    assert not same(quick(Still, **DP).state_dict, quick(Still, **DP).state_dict)
    assert noise.uniform(1000).min() > 0


def test_epsilon_is_a_valid_and_tight_bound_and_carries_over_a_resume():
    result = quick(Still, rounds=2, dp_clip_norm=1, dp_noise_multiplier=4)
    history = simulate(task=Still, resume=result.folder, rounds=4, progress=False).history
    assert not (result.folder / "partition.png").exists()
    for rounds, row in enumerate(history, 1):
        assert (row["train-loss"], row["clients"]) == (None, None)
        # With every client in every round this is one Gaussian mechanism, whose delta is known.
        mu = math.sqrt(rounds) / 4

        def delta(eps, mu=mu):
            cdf = stats.norm.cdf
            return cdf(mu / 2 - eps / mu) - math.exp(eps) * cdf(-mu / 2 - eps / mu)

        assert delta(row["epsilon"]) <= 1e-5 < delta(row["epsilon"] / 1.001)


def test_a_budget_is_spent_by_the_last_round_and_cannot_be_extended(caplog):
    result = quick(Still, rounds=3, fraction_train=0.25, dp_clip_norm=1, dp_epsilon=2)
    assert not caplog.records
    assert 1.99 < result.history[-1]["epsilon"] <= 2
    with pytest.raises(SettingsError, match="spend dp-epsilon in 3 rounds"):
        simulate(task=Still, resume=result.folder, rounds=4)


@pytest.mark.parametrize(
    ("task", "settings", "reason"),
    [
        (Still, {"algorithm": "scaffold"}, "send more than one clipped update"),
        (Still, {"algorithm": "fednova"}, "send more than one clipped update"),
        (Blobs, {}, "buffer 1.running_mean, which would escape clipping"),
        (Still, {"fraction_evaluate": 1}, "publishes clients' metrics"),
        (Still, {"stragglers": 0.5}, "depend on the others"),
        (Still, {"dp_clip_norm": 0}, "needs dp-clip-norm"),
        (Still, {"dp_noise_multiplier": 0}, "either dp-noise-multiplier or dp-epsilon"),
        (Still, {"dp_epsilon": 1}, "either dp-noise-multiplier or dp-epsilon"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(task, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        quick(task, **DP | settings)


def test_a_table_is_scaled_without_looking_at_it():
    schema = load(write("t.csv", [["a", "b", "label"], *table_rows()]), **DP).data_schema
    assert (schema.log, schema.mean) == (True, ())


def test_the_files_that_go_with_the_model_name_no_client():
    site_tables()
    assert (
        "north" not in (quick(None, num_clients=3, **POOLED, **DP).folder / "data.json").read_text()
    )
