"""`local_training` around loops that are not ours."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, Point, blobs, instruction
from torch import nn
from torch.optim import SGD
from twins import SIZES, assert_follows, batches_of, by_the_papers, in_an_app, small, usual_loop

from fedbloom.clients import local_training
from fedbloom.clients.state import DiskStore
from fedbloom.core import wire
from fedbloom.errors import ProtocolError

OPTIMIZERS = {
    "sgd": lambda groups: SGD(groups, 0.05, momentum=0.9),
    "adam": lambda groups: torch.optim.Adam(groups, 0.01),
}
pytestmark = pytest.mark.usefixtures("doubles")
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def step(optimizer, trained=None):
    optimizer.step()


def followed(algorithm, make, optimizers, loop, steps, given=lambda made: made):
    """The model after an app whose clients run `loop(model, optimizers, client, step)`."""

    def client(model, index, message, context):
        made = optimizers(model)
        with local_training(model, given(made), message, context) as training:
            loop(model, made, index, step)
        assert training.steps == steps * SIZES[index]
        return training.reply(SIZES[index])

    return in_an_app(algorithm, make, client)


@each_algorithm
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("given", [lambda made: made, lambda _: None], ids=["given", "found"])
def test_a_rich_loop_follows_the_papers(algorithm, kind, given):
    def make():
        torch.manual_seed(0)
        model = Blobs().model()
        model[3].p = 0
        model[0].bias.requires_grad_(False)
        return model

    def optimizer(model):
        head = {"params": model[4].parameters(), "lr": 0.02}
        return OPTIMIZERS[kind]([{"params": model[:4].parameters()}, head])

    def loop(model, optimizer, client, step):
        """With accumulation, clipping and a schedule."""
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for i, batch in enumerate(torch.utils.data.DataLoader(blobs(SIZES[client], client), 4)):
            nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
            if i % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                step(optimizer)
                optimizer.zero_grad()
                schedule.step()

    expected = by_the_papers(algorithm, make, lambda m, *rest: loop(m, optimizer(m), *rest))
    assert_follows(followed(algorithm, make, optimizer, loop, 1 / 8, given), expected)


def through_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])


@pytest.mark.parametrize("then", [0, 2], ids=["at the end", "and goes on"])
@pytest.mark.parametrize("decay", [1, 0.99])
@pytest.mark.parametrize("restore", [nn.Module.load_state_dict, through_data, "assign"])
def test_fednova_does_not_count_the_steps_that_a_loop_takes_back(then, decay, restore):
    if restore == "assign":  # new parameters, which no rule could follow any further
        then, restore = 0, partial(nn.Module.load_state_dict, assign=True)

    def run(wasted):
        def client(model, index, message, context):
            inputs, labels = blobs(SIZES[index], index).tensors

            def train(steps):
                optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
                for _ in range(steps):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()
                    next(model.parameters()).data.mul_(decay)

            with local_training(model, None, message, context) as training:
                train(3)
                best = copy.deepcopy(model.state_dict())
                train(wasted * index)
                restore(model, best)
                train(then)
            return training.reply(SIZES[index])

        return in_an_app("fednova", small, client)

    assert_follows(run(4), run(0))


def halve(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = parameter.grad / 2


class PassesOn(SGD):
    def step(self, closure=None):
        return super().step(closure)


class ThroughAHelper(SGD):
    def step(self):
        self.descend()

    def descend(self):
        super().step()


class Halving(SGD):
    """If it halved the correction too, the result would differ."""

    @torch.no_grad()
    def step(self):
        halve(self)
        SGD.step(self)


class Grandchild(Halving):
    pass


@torch.no_grad()
def descend(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        state = optimizer.state[parameter]
        state["velocity"] = 0.9 * state.get("velocity", 0) + parameter.grad
        parameter -= 0.05 * state["velocity"]


class Rewritten(SGD):
    """Never calls its parent's step."""

    def step(self):
        descend(self)


class WithAWarmUp(Rewritten):
    """Calls another `step`, and still not its parent's."""

    def step(self):
        SimpleNamespace(step=int).step()
        descend(self)


class Hybrid(SGD):
    """Hands the biases to a helper, as Muon does to AdamW."""

    def __init__(self, parameters, *args, **kwargs):
        parameters = list(parameters)
        super().__init__(parameters[::2], *args, **kwargs)
        self.helper = SGD(parameters[1::2], *args, **kwargs)

    def zero_grad(self):
        super().zero_grad()
        self.helper.zero_grad()

    def step(self):
        super().step()
        self.helper.step()


class Holder:
    """No Optimizer itself, like the scheduling wrapper of the annotated Transformer."""

    def __init__(self, *args, **kwargs):
        self.optimizer = SGD(*args, **kwargs)
        self.zero_grad = self.optimizer.zero_grad

    def step(self):
        halve(self.optimizer)
        self.optimizer.step()


@each_algorithm
@pytest.mark.parametrize(
    "kind", [PassesOn, ThroughAHelper, Halving, Grandchild, Rewritten, WithAWarmUp, Hybrid, Holder]
)
@pytest.mark.parametrize("given", [lambda made: made, lambda _: None], ids=["given", "found"])
def test_an_optimizer_around_another_is_followed_once_and_last(algorithm, kind, given):
    def loop(model, optimizer, client, step):
        for inputs, labels in batches_of(client):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            step(optimizer)

    def optimizer(model):
        return kind(model.parameters(), 0.05, momentum=0.9)

    scale = 0.5 if kind in (Halving, Grandchild, Holder) else 1
    expected = by_the_papers(algorithm, small, lambda *args: usual_loop(*args, scale=scale))
    steps = (1 + (kind is Hybrid)) / 8
    assert_follows(followed(algorithm, small, optimizer, loop, steps, given), expected)


def test_a_parent_class_that_never_had_an_object_is_followed_too(tmp_path):
    class Parent(torch.optim.Optimizer):
        def step(self):
            (x,) = self.param_groups[0]["params"]
            x.data -= x.grad

    class Replacing(Parent):
        def step(self):
            model.x.grad = torch.ones(1)
            super().step()

    optimizer = Replacing((model := Point()).parameters(), {})
    control = {wire.VECTOR + "control": wire.encode(np.array([10.0]))}
    with begin(model, optimizer, store=DiskStore(tmp_path), **control) as training:
        for _ in range(3):
            optimizer.step()
    assert (training.steps, model.x.item()) == (3, -3 * (1 + 10))


def gan():
    torch.manual_seed(0)
    return nn.ModuleDict({"g": nn.Linear(2, 4), "d": small()[:2].append(nn.Linear(8, 1))})


def gan_loop(model, optimizers, client, step, toggle=False):
    """The discriminator takes two steps for each of the generator's."""
    for real, _ in batches_of(client):
        for turn in "ddg":
            model.zero_grad()
            fake = model.g(real[:, :2].flip(0))
            if turn == "d":
                loss = model.d(fake.detach()).sigmoid().mean() - model.d(real).sigmoid().mean()
            else:
                model.d.requires_grad_(not toggle)
                loss = -model.d(fake).sigmoid().mean()
            if toggle:
                model.g.requires_grad_(turn == "g")
            loss.backward()
            if turn == "g" and len(optimizers) == 1:
                model.d.zero_grad()  # with two optimizers these gradients lie about
            step(optimizers[-(turn == "d")], trained=turn)
            model.requires_grad_()


GAN_OPTIMIZERS = {
    "two": lambda m: [SGD(net.parameters(), 0.05, momentum=0.5) for net in m.values()],
    "groups": lambda m: [SGD([{"params": n.parameters()} for n in m.values()], 0.05, momentum=0.5)],
    "toggled": lambda m: [SGD(m.parameters(), 0.05, momentum=0.5)],
}


@each_algorithm
@pytest.mark.parametrize("kind", GAN_OPTIMIZERS)
@pytest.mark.parametrize("given", [lambda made: made, lambda _: None], ids=["given", "found"])
def test_a_gans_step_corrects_and_counts_only_what_it_trains(algorithm, kind, given):
    def loop(*args):
        gan_loop(*args, toggle=kind == "toggled")

    two = GAN_OPTIMIZERS["two"]
    expected = by_the_papers(algorithm, gan, lambda m, *rest: gan_loop(m, two(m), *rest))
    assert_follows(followed(algorithm, gan, GAN_OPTIMIZERS[kind], loop, 3 / 8, given), expected)


@each_algorithm
def test_a_loop_may_make_an_optimizer_for_each_epoch_and_train_other_models(algorithm):
    def loop(model, _, client, step):
        for _ in range(2):
            usual_loop(model, client, step)
            usual_loop(small(), client, lambda optimizer: optimizer.step())

    expected = by_the_papers(algorithm, small, lambda m, *rest: loop(m, None, *rest))
    assert_follows(followed(algorithm, small, lambda _: None, loop, 2 / 8), expected)


def test_a_loop_that_makes_its_optimizer_may_convert_the_model_first():
    with begin(model := Point(), None, "fedprox") as training:
        optimizer = SGD(model.float().parameters(), 1.0)
        model.x.sum().backward()
        optimizer.step()
    assert (
        training.follower.correction.anchor[0].dtype == torch.float32
    )  # as it must follow a model to a GPU


def test_and_fedprox_still_pulls_to_the_global_model():
    with begin(model := Point(), None, "fedprox"):
        model.x.data += 10
        (0 * model.x.sum()).backward()
        SGD(model.parameters(), 1.0).step()
    assert model.x.item() == pytest.approx(10 - 0.1 * 10)


def test_fednova_is_fedavg_at_equal_steps_though_each_client_has_its_own_head():
    def make():
        return nn.ModuleList([small(), small()])

    def client(model, i, message, context):
        groups = [{"params": head.parameters()} for head in model]
        with local_training(model, optimizer := SGD(groups, 0.05, 0.9), message, context) as t:
            for inputs, labels in batches_of(0):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model[i](inputs), labels).backward()
                optimizer.step()
        return t.reply(SIZES[i])

    assert_follows(*(in_an_app(algorithm, make, client) for algorithm in ("fednova", "fedavg")))


def begin(model, optimizer, algorithm="scaffold", store=None, **config):
    arrays = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    sent = instruction(algorithm, arrays)
    return local_training(model, optimizer, (list(arrays.values()), sent | config), store)


def test_a_closure_and_an_unused_parameter_are_corrected(tmp_path):
    model = nn.ModuleList([Point(), Point()])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    control = {wire.VECTOR + "control": wire.encode(np.array([10.0, 20.0]))}
    with begin(model, optimizer, store=DiskStore(tmp_path), **control):
        optimizer.step(lambda: model[0].x.sum().backward())
    optimizer.zero_grad()
    optimizer.step()  # outside the block nothing is added
    assert [point.x.item() for point in model] == [-11, -20]


def test_mistakes_are_explained(tmp_path):
    model, store = nn.Linear(1, 1), DiskStore(tmp_path)
    optimizer = torch.optim.SGD([model.weight], 1.0)
    with pytest.raises(ProtocolError, match="pass Flower's context"):
        begin(model, optimizer).__enter__()
    with pytest.raises(ProtocolError, match="holds none of the model's"):
        begin(nn.Linear(1, 1), optimizer).__enter__()
    with pytest.raises(ProtocolError, match="Import the module"):
        begin(model, optimizer, **{wire.RULE: "unheard-of"}).__enter__()
    with begin(model, optimizer, store=store) as training:
        with pytest.raises(ProtocolError, match="took no step"):
            training.reply(1)
        model.weight.sum().backward()
        optimizer.step()
        model.bias.data += 1
        with pytest.raises(ProtocolError, match="bias was trained, but not by"):
            training.reply(1)
    with pytest.raises(ProtocolError, match="A generator is no PyTorch optimizer"):
        begin(model, model.parameters())
    with begin(model, None, store=store) as training:
        usual_loop(small(), 0, step)
    with pytest.raises(ProtocolError, match="optimizer of this model took no step"):
        training.reply(1)


@each_algorithm
def test_sparse_adam_trains_or_is_refused_with_the_reason(algorithm, tmp_path):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.5)
    with begin(model, optimizer, algorithm, DiskStore(tmp_path)):
        model(torch.tensor([1])).sum().backward()
        if algorithm in ("fedprox", "scaffold"):
            with pytest.raises(ProtocolError, match="SparseAdam takes only sparse ones"):
                optimizer.step()
        else:
            optimizer.step()
            assert model.weight.flatten().tolist() == pytest.approx([0, -0.5, 0], abs=1e-6)


@each_algorithm
def test_a_layer_that_the_loop_replaces_is_sent_or_refused(algorithm):
    def loop(model, _, client, step):
        model[2] = copy.deepcopy(model[2])
        usual_loop(model, client, step)

    if algorithm == "fedavg":
        expected = by_the_papers(algorithm, small, usual_loop)
        assert_follows(followed(algorithm, small, lambda _: None, loop, 1 / 8), expected)
    else:
        with pytest.raises(ProtocolError, match=r"2\.weight was trained.*replace"):
            followed(algorithm, small, lambda _: None, loop, 1 / 8)
