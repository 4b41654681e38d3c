import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from federations import ALGORITHMS, distance, quick, same
from PIL import Image
from released import HeadFirst
from samples import KINDS, image_folder, load, picture, table_rows, write
from torch import nn

from fedbloom import load_model, predict, simulate, simulation
from fedbloom.errors import DataError, FedbloomError, SettingsError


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


class Tutorial(nn.Module):
    def __init__(self, in_channels):
        super().__init__()
        self.first, self.second = nn.Conv2d(in_channels, 6, 5), nn.Conv2d(6, 16, 5)
        self.out = nn.LazyLinear(10)

    def forward(self, x):
        for conv in (self.first, self.second):
            x = nn.functional.max_pool2d(conv(x).relu(), 2)
        return self.out(self.flat(x))

    def flat(self, x):
        return x.view(-1, 256)


class Reshaping(Tutorial):
    def flat(self, x):
        return x.reshape(-1, 256)


def mnist_files():
    """Forty images in MNIST's own format, which is what gave them their odd strides."""
    (raw := Path("cache/MNIST/raw")).mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 2051, *pixels.shape)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        labels = struct.pack(">2I", 2049, 40) + bytes([*range(10)] * 4)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_tutorial_cnn_may_view_its_maps_on_mnist(algorithm):
    mnist_files()
    settings = {"dataset": "mnist", "data_dir": "cache", "partition": "iid", "algorithm": algorithm}
    settings["augment"] = algorithm in ALGORITHMS[:2]
    viewing, twin = (quick(None, model=kind, **settings) for kind in (Tutorial, Reshaping))
    assert same(viewing.state_dict, twin.state_dict)


def test_and_on_colour_images_in_training_and_prediction():
    image_folder("set", each=4)
    model = type("Three", (Tutorial,), {})(3)
    model.out = nn.Linear(256, 3)
    run = quick(None, dataset="set", model=model, image_size=28, augment=True, num_clients=2)
    assert predict(run.folder, "set", model=model).probabilities.shape == (12, 3)


def smallest_of_each_family():
    """A family is a module of torchvision's."""
    sizes, families = {}, {}
    for name in torchvision.models.list_models(torchvision.models):
        sizes[name] = torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"]
        families.setdefault(torchvision.models.get_model_builder(name).__module__, []).append(name)
    return [min(names, key=sizes.get) for names in families.values()]


@pytest.mark.parametrize("name", smallest_of_each_family())
def test_a_model_of_every_family_is_built_saved_and_reloaded(name):
    image_folder("set", each=1)
    settings = {"dataset": "set", "model": name, "num_clients": 1, "freeze": True}
    with simulation.opened(settings) as (folder, experiment):
        workload = experiment.workload
        workload.save_model(folder.path / "model.pt", workload.exchanged())
        inputs, _ = workload.train_data(0)[0]
        expected = workload.model.eval()(inputs[None]).softmax(1).detach()
    found = predict(folder.path, "set/bird/0.png").probabilities
    (folder.path / "model.pt").unlink()  # up to half a gigabyte
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_mnasnet_keeps_its_version_and_loads_without_it():
    image_folder("set", each=2)
    settings = {"dataset": "set", "model": "mnasnet0_5", "image_size": 32, "num_clients": 1}
    run = quick(None, rounds=1, **settings)
    torchvision.models.mnasnet0_5(num_classes=3).load_state_dict(run.state_dict)
    torch.save(dict(run.state_dict), run.folder / "model.pt")  # as release 0.1 wrote it
    assert same(load_model(run.folder).state_dict(), run.state_dict)
    again = load("set", model="mnasnet0_5", weights=run.folder / "model.pt").model()
    assert same(again.state_dict(), run.state_dict)


@pytest.mark.parametrize("name", ["efficientnet_v2_l", "resnet50", "swin_t", "inception_v3"])
@pytest.mark.parametrize("sizes", [[(300, 500), (90, 70), (224, 224)], [(224, 224)], [(32, 40)]])
def test_pretrained_weights_get_their_published_preprocessing(name, sizes):
    files = [Path(f"set/{kind}/0.png") for kind in KINDS]
    for i, file in enumerate(files):
        file.parent.mkdir(parents=True)
        picture(i, i, (8, 8)).resize(sizes[i % len(sizes)], Image.Resampling.BILINEAR).save(file)
    task = load("set", model=name, weights="torchvision", num_clients=1, partition="iid")
    inputs, labels = task.train_data(0).fetch(torch.arange(3))
    published = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    expected = torch.stack([published(Image.open(files[label])) for label in labels])
    # Images that are kept small are enlarged in floats, where Pillow rounds twice to bytes.
    kept = task.data_schema.decoded != task.data_schema.shape
    torch.testing.assert_close(inputs, expected, rtol=0, atol=1.3 / 255 / 0.224 if kept else 1e-6)


def test_a_photo_is_framed_for_prediction_as_for_training_and_a_thin_strip_is_no_burden():
    image_folder("set", each=2)
    Image.new("RGB", (1, 500_000)).save("set/cat/strip.png")
    picture(0, 0, (8, 8)).resize((400, 300)).save("photo.png")
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "imagenet.pt")
    run = quick(None, dataset="set", model="squeezenet1_1", weights="imagenet.pt", rounds=1).folder
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    expected = load_model(run)(published(Image.open("photo.png"))[None]).softmax(1).detach()
    np.testing.assert_allclose(predict(run, "photo.png").probabilities, expected, atol=1e-6)


def test_maxvit_takes_the_sizes_that_its_windows_divide():
    task = load("digits", model="maxvit_t", image_size=448)
    with torch.no_grad():
        assert task.model().eval()(task.train_data(0)[0][0][None]).shape == (1, 10)
    with pytest.raises(SettingsError, match="image-size 300 does not suit maxvit_t"):
        load("digits", model="maxvit_t", image_size=300).model()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_freeze_trains_the_layer_that_gives_the_output(algorithm):
    start = HeadFirst((64,), 10)
    result = quick(None, model=start, freeze=True, algorithm=algorithm)
    moved = [n for n, t in start.state_dict().items() if not torch.equal(t, result.state_dict[n])]
    assert moved == ["head.weight", "head.bias"]


def test_and_that_layer_is_the_one_that_other_classes_replace():
    torch.save((other := HeadFirst((64,), 7)).state_dict(), "other.pt")
    model = load("digits", model=HeadFirst, weights="other.pt").model()
    assert same(model.aside.state_dict(), other.aside.state_dict())
    assert model.head.weight.shape == (10, 4)


def test_looking_for_the_head_leaves_a_shared_backbone_as_it_was():
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8))

    def net(num_classes):
        return nn.Sequential(backbone, nn.Linear(8, num_classes))

    torch.save(net(10).state_dict(), "start.pt")
    model = load("digits", model=net, weights="start.pt").model()
    assert all(module.training for module in model.modules())
    model(torch.rand(2, 64)).square().sum().backward()
    assert backbone[1].weight.grad.any()


def test_weights_of_an_earlier_run_meet_its_columns_scaling_and_classes():
    rows = [["length", "mass", "label"], *table_rows()]
    first = quick(None, dataset=write("first.csv", rows), rounds=5, partition="iid").folder
    heavy = [[f"{float(mass) + 900}", label, length] for length, mass, label in table_rows(seed=1)]
    write("second.csv", [["Mass", "label", "length"], *heavy])
    settings = {"weights": first / "model.pt", "learning_rate": 1e-12, "classes": KINDS[::-1]}
    second = quick(None, dataset="second.csv", **settings)
    before, after = (predict(run, "second.csv") for run in (first, second.folder))
    np.testing.assert_allclose(after.probabilities[:, ::-1], before.probabilities, atol=1e-6)
    assert json.loads((second.folder / "data.json").read_text())["features"] == ["length", "mass"]

    # It trained on them so, too: the same rows in the first table's order give the same model.
    write("third.csv", [rows[0], *([length, mass, label] for mass, label, length in heavy)])
    settings["learning_rate"] = 0.05
    ends = [quick(None, dataset=name, **settings) for name in ("second.csv", "third.csv")]
    assert same(ends[0].state_dict, ends[1].state_dict)
    assert distance(ends[0].state_dict, second.state_dict) > 0.01
    assert len(simulate(resume=ends[0].folder, rounds=3).history) == 3
    write("fourth.csv", [["length", "width", "label"], *rows[1:]])
    with pytest.raises(DataError, match=r"fourth\.csv has no column 'mass'"):
        quick(None, dataset="fourth.csv", **settings)


class Sloped(nn.Linear):
    def __init__(self, slope=0.0):
        super().__init__(64, 10)
        self.slope = slope
        self.register_buffer("noise", torch.randn(10), persistent=False)

    def forward(self, x):
        self.last_batch = len(x)  # no option, though it looks like one
        return nn.functional.leaky_relu(super().forward(x.flatten(1)), self.slope) + self.noise


@pytest.mark.parametrize("model", [nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), Sloped(0.5)])
def test_a_model_that_its_name_does_not_make_again_is_asked_for(model):
    result = quick(None, model=model)
    with pytest.raises(FedbloomError, match=re.escape("Pass a model like the run's, as model=")):
        load_model(result.folder)
    assert same(load_model(result.folder, model=model).state_dict(), result.state_dict)
    with pytest.raises(FedbloomError, match="does not fit the model"):
        load_model(result.folder, model=nn.Linear(1, 1))


def test_one_that_it_does_make_again_is_not_and_has_the_runs_random_constants():
    assert load_model(quick(None, model=Sloped()).folder).slope == 0
    result = quick(None, model=Sloped)
    inputs, labels = load("digits").test_data().fetch(torch.arange(360))
    loss = nn.functional.cross_entropy(load_model(result.folder)(inputs), labels)
    assert result.history[-1]["test-loss"] == pytest.approx(loss.item())
    assert torch.equal(*(load_model(result.folder, model=m).noise for m in (None, Sloped)))
