"""Runs on Flower's real simulation engine. Each start takes many seconds, so each checks much."""

from pathlib import Path

import torch
from federations import distance

from fedbloom import simulate

ROOT = Path(__file__).parents[1]


def test_flwr_run_agrees_with_the_local_engine_and_installs_nothing(flwr_run, tmp_path):
    settings = 'algorithm="scaffold" model="lenet" num-clients=7 fraction-train=0.8'
    output = flwr_run(ROOT, f'{settings} num-server-rounds=3 out="{tmp_path}/run"')
    assert f"Run folder: {tmp_path}/run" in output
    assert "No additional application dependencies needed" in output
    local = simulate(
        algorithm="scaffold", model="lenet", num_clients=7, fraction_train=0.8, rounds=3
    )
    assert distance(torch.load(tmp_path / "run/model.pt"), local.state_dict) <= 1e-5
