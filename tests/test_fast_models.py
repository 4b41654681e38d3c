"""Which models the kernels serve, and that a run gives the same model with them and without."""

import gc
import os
import random
import shutil
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, distance, quick
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import fedbloom
from fedbloom import Task
from fedbloom.clients import Correction, LocalRule, TorchClient
from fedbloom.data import builtin
from fedbloom.kernels.chain import Chain
from fedbloom.kernels.descent import Descent
from fedbloom.kernels.serving import kernels_of
from fedbloom.strategies import FedAvg

SLOPE = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding="same"), nn.Conv2d(4, 6, 3)
        self.drop, self.out = nn.Dropout2d(0.2), nn.Linear(24, 3)

    def features(self, x):
        x = F.max_pool2d(torch.relu(self.first(x)), 2)
        return F.relu(F.max_pool2d(self.drop(self.second(x)), 2), inplace=True)

    def forward(self, x):
        x = self.features(x).view(x.size(0), -1)
        return F.log_softmax(self.out(F.dropout(x, 0.1, self.training)), dim=1)


def smooth():
    maps = nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.ELU(inplace=True)
    more = nn.Conv2d(3, 4, 3, padding=2), nn.GELU(), nn.Dropout(), nn.SELU(), nn.Flatten()
    rows = nn.Linear(256, 9), nn.LeakyReLU(0.2, True), nn.Mish(), nn.SiLU(True), nn.Linear(9, 3)
    return nn.Sequential(*maps, *more, *rows)


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 20), nn.ReLU(), nn.Linear(20, 3))


class Pictures(Task):
    max_grad_norm = 0.5
    make = Net

    def model(self):
        return type(self).make()

    def train_data(self, client_id):
        labels = torch.arange(70 + 9 * client_id) % 3
        return TensorDataset(torch.randn(len(labels), 1, 12, 12) + labels.view(-1, 1, 1, 1), labels)

    def test_data(self):
        return self.train_data(30)


def changed(**members):
    return type("Changed", (Pictures,), members)


@pytest.fixture
def calls(monkeypatch):
    """Counts whole steps, and passes through a chain."""
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or method(*args))

    count(Descent, "step")
    count(Chain, "forward")
    return counts


def compared(calls, task, **settings):
    """Holds a run against its twin without kernels. Of the steps, the share that were whole."""
    settings = {"num_clients": 2, "batch_size": 32, "learning_rate": 0.05} | settings
    plain = quick(task, kernels=False, **settings)
    assert not calls
    fast = quick(task, **settings)
    assert distance(fast.state_dict, plain.state_dict) < 2e-6
    for column in ("train-loss", "test-loss"):
        assert fast.history[-1][column] == pytest.approx(plain.history[-1][column], rel=1e-5)
    assert fast.history[-1]["train-loss"] != fast.history[0]["train-loss"]
    return calls["step"] / (2 * 2 * 3)  # rounds, clients and batches


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("make", [Net, smooth, dense])
@pytest.mark.parametrize("settings", [{"weight_decay": 0.01}, {"momentum": 0, "max_grad_norm": 0}])
def test_every_algorithm_takes_whole_steps(algorithm, make, settings, calls):
    assert (
        compared(calls, changed(make=make), algorithm=algorithm, proximal_mu=0.5, **settings) == 1
    )


def penalised(task, output, target):
    return F.nll_loss(output, target) + 0.1 * task.net.out.weight.square().sum()


def of_the_gradient(task, output, target):
    loss = F.nll_loss(output, target)
    if not loss.requires_grad:
        return loss
    (gradient,) = torch.autograd.grad(loss, task.net.first.weight, create_graph=True)
    return loss + gradient.square().sum()


def constrained(task, output, target):
    if output.requires_grad and len(output) > 2:  # in training, and not in the trial
        task.net.out.weight.data = task.net.out.weight.data.renorm(2, 0, 0.3)
    return F.nll_loss(output, target)


def remembered(task, parameters):
    task.sgd = torch.optim.SGD(parameters, 0.05, 0.9)
    return task.sgd


def meddling(change):
    """A task that does so before each step, with a flag that the batch decides."""

    def augment(task, inputs):
        change(task, bool(inputs[0, 0, 0, 0] > 1))
        return inputs

    return {"model": kept, "optimizer": remembered, "augment": augment}


def kept(task):
    task.net = Net()
    return task.net


def with_ignored_labels(task, client_id):
    data = Pictures.train_data(task, client_id)
    data.tensors[1][:5] = -100
    return data


def sgd(**options):
    return lambda _, parameters: torch.optim.SGD(parameters, 0.05, 0.9, **options)


def two_rates(_, parameters):
    return torch.optim.SGD(
        [{"params": parameters[:2], "lr": 0.2}, {"params": parameters[2:]}], 0.05
    )


def with_a_frozen_layer():
    (model := Net()).first.requires_grad_(False)
    return model


def with_a_gradient_hook():
    (model := Net()).out.weight.register_hook(lambda gradient: 2 * gradient)
    return model


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
@pytest.mark.parametrize(
    ("members", "whole"),
    [
        ({"loss": lambda _, o, t: F.nll_loss(o, t, torch.tensor([1.0, 2, 5]))}, 1),
        ({"loss": penalised, "model": kept}, 1),
        ({"train_data": with_ignored_labels}, 1),
        ({"optimizer": two_rates}, 1),
        ({"loss": of_the_gradient, "model": kept}, 0),
        ({"loss": constrained, "model": kept}, 0),
        ({"optimizer": sgd(nesterov=True)}, 0),
        ({"optimizer": sgd(dampening=0.5)}, 0),
        ({"optimizer": lambda _, parameters: torch.optim.Adam(parameters, eps=1e-3)}, 0),
        ({"make": with_a_frozen_layer}, 0),
        ({"make": with_a_gradient_hook}, 0),
        ({"forward": lambda _, model, inputs: model(inputs) + model(-inputs)}, 0),
    ],
)
def test_other_steps_go_through_autograd_and_still_use_the_kernels(
    algorithm, members, whole, calls
):
    assert compared(calls, changed(**members), algorithm=algorithm) == whole
    assert calls["forward"] >= 2 * 2 * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda task, flag: task.sgd.param_groups[0].update(lr=0.01 + 0.1 * flag),
        lambda task, flag: task.sgd.param_groups[0].update(nesterov=flag),
        lambda task, flag: task.net.drop.train(flag),
        lambda task, flag: task.net.second.requires_grad_(flag),
        lambda task, _: setattr(
            task.net.out.weight, "data", task.net.out.weight.data.clamp(max=0.1)
        ),
    ],
)
def test_what_a_task_changes_between_steps_takes_effect(change, calls):
    assert compared(calls, changed(**meddling(change))) > 0


class Declared(LocalRule):
    name = "declared"

    def declare_correction(self):
        ones = [torch.ones_like(y) for y in self.parameters]
        return Correction(pull=0.1, anchor=ones, shift=[0.05 * one for one in ones])


class Broadcast(LocalRule):
    name = "broadcast"

    def declare_correction(self):
        ones = [torch.tensor(1.0)] * len(self.parameters)
        return Correction(pull=0.1, anchor=ones, shift=[0.05 * one for one in ones])


class ByHand(LocalRule):
    name = "by-hand"

    def before_step(self):
        for gradient, y in zip(self.gradients(), self.parameters, strict=True):
            gradient += 0.1 * (y - 1) + 0.05


def test_a_users_declared_correction_takes_whole_steps_and_equals_one_by_hand(calls):
    def trained(rule):
        return quick(Pictures, algorithm=type("Own", (FedAvg,), {"rule": rule})).state_dict

    expected = trained("by-hand")
    assert distance(trained("broadcast"), expected) < 2e-6
    assert not calls["step"]
    assert distance(trained("declared"), expected) < 2e-6
    assert calls["step"]


def test_momentum_passes_between_whole_steps_and_pytorchs(calls, monkeypatch):
    monkeypatch.setattr("fedbloom.kernels.limits.allow", lambda _, examples: examples < 32)
    task = changed(make=dense)
    assert compared(calls, task, algorithm="fednova", local_epochs=2) == 2 / 3  # each ragged batch


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Net.forward(self, x)


def detaching(self, x):
    with torch.no_grad():
        x = self.features(x)
    return self.out(x.flatten(1))


NO_CHAINS = {
    "counts": counting,
    "detaches": detaching,
    "draws": lambda self, x: Net.forward(self, x if random.random() < 0.5 else -x),
    "branches": lambda self, x: Net.forward(self, x if x.mean() > 1 else -x),
    "reverses": lambda self, x: self.out(Reversed.apply(self.features(x)).flatten(1)),
    "skips": lambda self, x: Net.forward(self, x) + self.first(x)[:, :3, 0, 0],
    "recomputes": lambda self, x: checkpoint(Net.forward, self, x.sin(), use_reentrant=False),
    "mixes examples": lambda self, x: Net.forward(self, x.view(12, -1).T.reshape(x.shape)),
}


@pytest.mark.parametrize("name", NO_CHAINS)
def test_a_model_that_is_no_chain_runs_its_own_code_on_single_kernels(name, calls):
    kind = type("Odd", (Net,), {"forward": NO_CHAINS[name]})
    assert kernels_of(model := kind()).chain(model, torch.rand(32, 1, 12, 12)) is None
    assert compared(calls, changed(make=kind)) == 0
    assert calls["forward"] or name == "recomputes"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(1, 20, 3), nn.Conv2d(20, 20, 3, padding=1, bias=False)
        self.norm, self.out = nn.BatchNorm2d(20), nn.Linear(2000, 3)

    def forward(self, x):
        x = F.dropout(self.stem(x), 0.2, self.training)
        x = torch.tanh(x + self.norm(self.conv(x)))
        tokens = x.flatten(2).transpose(1, 2).contiguous()  # a copy, in the usual order
        tokens += 0.1
        x = x + 0.1 * torch.randn_like(x) + F.dropout(tokens, 0.1).view_as(x)
        return self.out(x.view(len(x), -1))


def test_a_wide_one_cannot_tell_that_its_channels_come_last(calls):
    assert compared(calls, changed(make=Residual), learning_rate=0.01) == 0


def test_a_model_with_hooks_runs_as_it_is(calls):
    def make():
        (model := Net()).second.register_forward_hook(lambda _, __, output: output + 1)
        return model

    compared(calls, changed(make=make))
    assert not calls


class Switched(Net):
    deep = True

    def forward(self, x):
        scores = self.out(self.features(x).flatten(1))
        return scores.relu() if self.deep and not SLOPE else scores


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model, "deep", False),
        lambda _, patch: patch.setattr(Switched, "deep", False),
        lambda _, patch: patch.setitem(globals(), "SLOPE", 1),
        lambda model, _: setattr(model, "out", nn.Linear(24, 5)),
        lambda model, _: setattr(model.out.weight, "data", torch.randn(3, 24)),
        lambda model, _: setattr(model.first, "padding_mode", "circular"),
        lambda model, _: model.out.register_forward_hook(lambda _, __, output: output + 1),
        lambda model, _: [setattr(p, "data", p.data[:2]) for p in model.out.parameters()],
        lambda model, _: model.train(),
    ],
)
def test_a_change_to_the_model_is_noticed(change, monkeypatch):
    torch.manual_seed(0)
    model, inputs = Switched().eval(), torch.randn(8, 1, 12, 12)
    before = kernels_of(model).chain(model, inputs)(inputs)
    change(model, monkeypatch)
    outputs = []
    for function in (model, kernels_of(model).chain(model, inputs) or model):
        torch.manual_seed(0)
        outputs.append(function(inputs))
    torch.testing.assert_close(*outputs)
    assert not torch.equal(before, outputs[1])


def test_our_client_uses_them_and_leaves_the_model_as_it_was(calls):
    def fit(model, **options):
        torch.manual_seed(0)
        client = TorchClient(model, data, data, momentum=0.9, **options)
        trained = client.fit(start, {})[0]
        return np.concatenate([*map(np.ravel, trained), client.evaluate(trained, {})[:1]])

    model, data = Net(), Pictures().train_data(0)
    start, attributes = TorchClient(model, data).get_parameters({}), set(vars(model))
    expected = fit(model, kernels=False)
    assert not calls
    np.testing.assert_allclose(fit(model), expected, atol=2e-6)
    assert (calls["step"], calls["forward"], set(vars(model))) == (3, 4, attributes)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_our_client_steps_what_its_optimizer_holds_besides_the_model():
    scale, model = nn.Parameter(torch.ones(1)), dense()
    own = {
        "loss": lambda output, target: F.cross_entropy(scale * output, target),
        "optimizer": lambda parameters: torch.optim.SGD([*parameters, scale], 0.1),
    }
    client = TorchClient(model, Pictures().train_data(0), **own)
    client.fit(client.get_parameters({}), {})
    assert scale != 1


def test_gradients_of_gradients_through_a_convolution_that_is_used_twice(calls):
    conv, x = nn.Conv2d(2, 2, 3), torch.randn(32, 2, 8, 8)

    def second(output):
        (first,) = torch.autograd.grad(output.square().mean(), conv.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [*conv.parameters()])

    def twice():
        return conv(conv(x).tanh())

    torch.testing.assert_close(
        second(kernels_of(conv).output(conv, x, twice, True)), second(twice())
    )
    assert calls["forward"] == 2


def test_the_digits_are_scikit_learns():
    pixels, labels = load_digits(return_X_y=True)
    test = builtin.load("digits", Path()).test
    assert np.array_equal(test.inputs.reshape(-1, 64) * 16, pixels[::5])
    assert np.array_equal(test.labels, labels[::5])


def test_compiled_code_is_found_from_any_copy_and_a_bad_cache_is_no_error(tmp_path):
    def hits(copy, cache):
        script = (
            "from fedbloom.kernels.sums import _add_scaled as f; print(len(f.stats.cache_hits))"
        )
        env = os.environ | {"PYTHONPATH": copy, "XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": ""}
        return int(subprocess.check_output([sys.executable, "-c", script], env=env))

    for copy in "ab":  # as `flwr run` installs each version of an app in a folder of its own
        shutil.copytree(Path(fedbloom.__file__).parent, Path(copy, "fedbloom"))
    assert [hits(copy, tmp_path / "cache") for copy in "ab"] == [0, 1]
    for file in Path("cache").rglob("*.nbc"):
        file.write_bytes(b"")
    Path("file").touch()
    assert [hits("a", tmp_path / cache) for cache in ("cache", "file")] == [0, 0]
