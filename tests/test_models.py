from pathlib import Path

import pytest
import torch
import torchvision
from federations import quick
from samples import image_folder, load
from torch import nn

from fedbloom import load_model
from fedbloom.errors import SettingsError


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("mobilenet_v3_small", {}, (3, 8, 8)),
        ("squeezenet1_1", {}, (3, 17, 17)),
        ("googlenet", {}, (3, 15, 15)),
        ("shufflenet_v2_x0_5", {"image_size": 40}, (3, 40, 40)),
        ("vit_b_32", {}, (3, 224, 224)),
    ],
)
def test_a_torchvision_classifier_is_fitted_to_the_data(name, settings, shape):
    task = load("digits", model=name, **settings)
    inputs, _ = task.train_data(0).fetch(torch.arange(2))
    assert inputs.shape[1:] == shape
    assert task.model()(inputs).shape == (2, 10)


def test_a_frozen_pretrained_backbone_stays_whole_and_is_not_sent():
    image_folder("set")
    published = torchvision.models.resnet18().state_dict()
    torch.save(published, "imagenet.pt")
    settings = {"model": "resnet18", "weights": "imagenet.pt", "freeze": True, "image_size": 32}
    result = quick(None, dataset="set", algorithm="scaffold", num_clients=2, **settings)
    assert [k for k, v in published.items() if not torch.equal(v, result.state_dict[k])] == [
        "fc.weight",
        "fc.bias",
    ]
    assert result.history[-1]["bytes"] < 4 * sum(v.numel() for v in published.values()) / 100
    torchvision.models.resnet18(num_classes=3).load_state_dict(result.state_dict)
    assert load("set", **settings).data_schema.mean == (0.485, 0.456, 0.406)


def test_a_run_can_start_from_another_runs_model():
    first = quick(None, rounds=5, learning_rate=0.05)
    weights = first.folder / "model.pt"
    second = quick(None, rounds=1, learning_rate=1e-9, weights=weights, seed=1)
    assert second.history[0]["test-loss"] == pytest.approx(first.history[-1]["test-loss"], rel=1e-4)
    with pytest.raises(SettingsError, match="is for another model"):
        quick(None, model="lenet", weights=weights)


def test_an_own_model_is_found_in_the_current_directory():
    Path("my_net.py").write_text(
        "from torch import nn\n"
        "def net(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))\n"
    )
    result = quick(None, model="my_net:net")
    assert load_model(result.folder)[1].weight.shape == (10, 64)


class OnAnotherDevice(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) + torch.zeros(10, device="meta")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            nn.Sequential(nn.Flatten(), nn.Linear(784, 10)),
            r"inputs of shape \(1, 8, 8\).*input size",
        ),
        (
            nn.Sequential(nn.Flatten(), nn.Linear(64, 2)),
            r"shape \(2,\), but the data has 10 classes",
        ),
        (OnAnotherDevice(64, 10), "Make its tensors on cpu"),
        (lambda depth: None, "missing 1 required.*It may take num_classes"),
    ],
)
def test_the_trial_batch_explains_a_model_that_does_not_fit(model, message):
    with pytest.raises(SettingsError, match=message):
        quick(None, model=model)
    assert not Path("runs").exists()
