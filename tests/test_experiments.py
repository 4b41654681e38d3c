import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedbloom.comparison.plan import Plan
from fedbloom.config import read_toml

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.toml")), ids=lambda path: path.stem)
def test_each_experiment_is_a_valid_comparison(path):
    settings = read_toml(path)
    assert len(Plan.parse(settings.pop("compare")).trials(settings)) >= 2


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
