import contextlib
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedbloom import simulate
from fedbloom.comparison.plan import Plan
from fedbloom.comparison.variants import variants_of
from fedbloom.config import read_toml

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_experiment_is_a_valid_comparison(path):
    settings = read_toml(path)
    plan = Plan.parse(settings.pop("compare"))
    with contextlib.chdir(EXPERIMENTS):
        assert len(variants_of(plan, settings)) * len(plan.seeds) >= 2


def test_unequal_steps_mislead_fedavg_and_fedprox_but_hardly_fednova_and_not_scaffold(cli):
    sys.path.append(str(EXPERIMENTS))
    q = importlib.import_module("quadratics")
    assert cli("compare", EXPERIMENTS / "quadratics.toml", "--out", "q")[0] == 0
    ends = {
        p.parent.name.removesuffix("_seed=0"): torch.load(p)["x"]
        for p in Path("q").glob("*/model.pt")
    }
    # With mu = 1 a client heads for the midpoint of x and its centre, at twice the curvature.
    expected = {
        "fedavg": q.fixed_point(0.01),
        "fedprox": q.fixed_point(2 * 0.01),
        "fednova": q.fixed_point(0.01, normalised=True),
        "scaffold": q.OPTIMUM,
    }
    for name, point in expected.items():
        np.testing.assert_allclose(ends[name], point, atol=1e-3, err_msg=name)
    assert (
        np.linalg.norm(expected["fednova"] - q.OPTIMUM)
        < np.linalg.norm(expected["fedavg"] - q.OPTIMUM) / 10
    )


def test_the_synthetic_experiment_trains_as_the_data_set_does_and_reports_the_training_loss():
    sys.path.append(str(EXPERIMENTS))
    task = importlib.import_module("synthetic").OnTrainingExamples()
    shared = {"algorithm": "fedprox", "num_clients": 3, "rounds": 2, "local_epochs": 1}
    wrapped = simulate(task=task, max_grad_norm=0, **shared)
    built_in = simulate(dataset="synthetic", max_grad_norm=0, **shared)
    torch.testing.assert_close(wrapped.state_dict, built_in.state_dict, rtol=0, atol=0)

    weight, bias = built_in.state_dict.values()
    examples = [example for client in range(3) for example in task.train_data(client)]
    losses = [-(weight @ x + bias).log_softmax(0)[y].item() for x, y in examples]
    assert wrapped.history[-1]["test-loss"] == pytest.approx(np.mean(losses), rel=1e-5)
