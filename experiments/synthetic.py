"""FedProx (Li et al., MLSys 2020) on synthetic(1, 1), with and without stragglers.

From this folder, `fedbloom compare synthetic.toml` runs it, and `python synthetic.py` then
draws the training loss and prints the table.
"""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedbloom import Task
from fedbloom.tasks.synthetic import Synthetic


class OnTrainingExamples(Task):
    """`dataset = "synthetic"`, but evaluated as in the paper: on all training examples."""

    @cached_property
    def built_in(self):
        return Synthetic(self.settings.replace(task=""))

    def model(self):
        return self.built_in.model()

    def train_data(self, client_id):
        return self.built_in.train_data(client_id)

    def test_data(self):
        clients = map(self.train_data, range(self.settings.num_clients))
        pairs = [data.fetch(torch.arange(len(data))) for data in clients]
        return TensorDataset(*map(torch.cat, zip(*pairs, strict=True)))


def held_out_accuracy(run):
    task = Synthetic(run.settings().replace(task=""))
    model, (inputs, labels) = task.model(), task.test_data().tensors
    model.load_state_dict(torch.load(run.path / "model.pt"))
    return (model(inputs).argmax(1) == labels).double().mean().item()


if __name__ == "__main__":
    from fedbloom.runs import figures, scores
    from fedbloom.runs.folder import RunFolder

    out = Path(__file__).resolve().parents[1] / "runs/synthetic"
    with figures.figure(out / "training-loss.png", (9, 3.6), print) as figure:
        for axes, stragglers in zip(figure.subplots(1, 2, sharey=True), (0, 0.9), strict=True):
            for mu in (0, 1):
                run = RunFolder(out / f"fedprox_stragglers={stragglers}_proximal-mu={mu}_seed=0")
                rounds, losses = zip(
                    *scores.series(run.history(), "test-loss").items(), strict=True
                )
                axes.plot(rounds, losses, label=f"mu = {mu}")
                print(
                    f"stragglers {stragglers:.0%}, mu {mu}: final loss {losses[-1]:.3f}, "
                    f"change a round {np.abs(np.diff(losses)[-100:]).mean():.3f}, "
                    f"held-out accuracy {held_out_accuracy(run):.1%}"
                )
            axes.set(xlabel="round", ylabel="training loss", title=f"{stragglers:.0%} stragglers")
            axes.legend()
