"""Objective inconsistency (Wang et al., NeurIPS 2020): quadratics with unequal local steps.

From this folder, `fedbloom compare quadratics.toml` runs it, and `python quadratics.py` then
draws the distance to the optimum.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task

# Client i has the loss |x - e_i|^2 / 2, and takes STEPS[i] steps a round.
CENTRES = np.array([[0.0, 0.0], [4.0, 0.0], [0.0, 4.0], [6.0, 6.0]])
STEPS = np.array([1, 2, 5, 20])
OPTIMUM = CENTRES.mean(0)


def fixed_point(rate, normalised=False):
    """Where FedAvg ends: each client pulls by the share of the way that it covers in a round.

    FedNova divides each pull by the client's steps.
    """
    pulls = 1 - (1 - rate) ** STEPS
    return np.average(CENTRES, axis=0, weights=pulls / STEPS if normalised else pulls)


class Position(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.tensor([-4.0, -2.0], dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs), -1)


class Quadratics(Task):
    def model(self):
        return Position()

    def train_data(self, client_id):
        """A step an example, at batch size 1."""
        return self._at(CENTRES[client_id], STEPS[client_id])

    def test_data(self):
        return self._at(OPTIMUM, 1)

    def loss(self, output, target):
        return (output - target).square().sum(1).mean() / 2

    def metrics(self, output, target):
        return {"distance": (output - target).norm(dim=1).mean()}

    def _at(self, point, examples):
        return TensorDataset(torch.zeros(examples, 1), torch.tensor(point).expand(examples, -1))


if __name__ == "__main__":
    from fedbloom.runs import figures, scores
    from fedbloom.runs.folder import RunFolder

    out = Path(__file__).resolve().parents[1] / "runs/quadratics"
    with figures.figure(out / "distance.png", (6.5, 4), print) as figure:
        axes = figure.subplots()
        for name in ("fedavg", "fedprox", "scaffold", "fednova"):
            run = RunFolder(out / f"{name}_seed=0")
            rounds, distances = zip(*scores.series(run.history(), "distance").items(), strict=True)
            axes.plot(rounds, np.log10(distances), label=name)
            print(f"{name}: {distances[-1]:.3g}")
        closed = np.linalg.norm(fixed_point(run.settings().learning_rate) - OPTIMUM)
        print(f"FedAvg's fixed point: {closed:.3g}")
        axes.axhline(np.log10(closed), color="black", ls=":", label="FedAvg's fixed point")
        axes.set(xlabel="round", ylabel="log10 of the distance to the optimum")
        axes.legend()
