"""A GPU against the CPU. To run these, set CUDA_VISIBLE_DEVICES=0."""

import numpy as np
import pytest
import torch
from federations import ALGORITHMS as FOUR
from federations import Blobs, blobs, distance, quick
from kits import deploy, edit
from samples import hospitals, image_folder
from torch import nn
from torch.utils.data import TensorDataset
from twins import SIZES, assert_follows, in_an_app, small

from fedbloom import load_model, predict, simulate
from fedbloom.algorithms import ALGORITHMS
from fedbloom.clients import local_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


class Exact(Blobs):
    """In float64, and without dropout, whose draws differ between devices."""

    def model(self):
        model = super().model().double()
        model[3].p = 0
        return model

    def train_data(self, client_id):
        inputs, labels = super().train_data(client_id).tensors
        return TensorDataset(inputs.double(), labels)

    def test_data(self):
        return self.train_data(9)


@pytest.mark.parametrize(
    "settings",
    [
        *({"algorithm": name} for name in ALGORITHMS),
        {"secure_aggregation": True},
        {"aggregation": "median", "tolerate": 1, "attack": "label-flip", "attackers": 1},
    ],
    ids=str,
)
def test_a_run_gives_the_cpus_model_and_scores(settings):
    here, there = (quick(Exact, device=d, fraction_evaluate=1, **settings) for d in ("cpu", "cuda"))
    for path in here.folder.rglob("*.pt"):
        found = torch.load(there.folder / path.relative_to(here.folder))
        torch.testing.assert_close(found, torch.load(path), rtol=0, atol=1e-9)  # devices too
    assert there.history[-1]["client-loss"] == pytest.approx(here.history[-1]["client-loss"])


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_goes_on_on_the_other_device(first, then):
    begun = quick(Exact, algorithm="scaffold", device=first)
    resumed = simulate(task=Exact, resume=begun.folder, rounds=4, device=then)
    whole = quick(Exact, algorithm="scaffold", rounds=4)
    assert distance(resumed.state_dict, whole.state_dict) < 1e-9


def test_a_table_and_images_train_there_and_predict_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    image_folder("photos")
    hospitals()
    for data in ("hospitals", "photos"):
        runs = [simulate(dataset=data, rounds=2, device=d).folder for d in ("cpu", "cuda")]
        assert not any(p.is_cuda for p in load_model(runs[1]).parameters())
        np.testing.assert_allclose(*(predict(run, data).probabilities for run in runs), atol=1e-3)


def test_a_site_trains_on_its_own_gpu(init):
    init("--algorithm", "scaffold")
    expected, _ = deploy()
    edit("north/site.toml", settings={"device": "cuda"})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert distance(deploy()[0], expected) < 1e-4
    assert torch.cuda.max_memory_allocated() > before


@pytest.mark.usefixtures("doubles")
@pytest.mark.parametrize("algorithm", FOUR)
def test_a_loop_may_move_its_model_there_inside_the_block(algorithm):
    def run(device):
        def client(model, index, message, context):
            inputs, labels = (t.to(device) for t in blobs(SIZES[index], index).tensors)
            with local_training(model, None, message, context) as training:
                optimizer = torch.optim.SGD(model.to(device).parameters(), 0.05, momentum=0.9)
                for _ in range(2 + index):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()
            return training.reply(SIZES[index])

        return in_an_app(algorithm, small, client)

    assert_follows(run("cuda"), run("cpu"))
