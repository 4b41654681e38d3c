"""Batches, outputs and optimizers of any form, against plain loops."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from federations import ALGORITHMS, Blobs, blobs, instruction, quick
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.data import BatchSampler, DataLoader, TensorDataset
from twins import MU, ROUNDS, SIZES, assert_follows, by_the_papers, from_the_docs, in_an_app, small

from fedbloom import Task, load_model
from fedbloom.clients import TorchClient, local_training
from fedbloom.clients.state import DiskStore
from fedbloom.errors import FedbloomError
from fedbloom.tasks.collation import to_device

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
pytestmark = pytest.mark.usefixtures("doubles")
SETTINGS = {"num_clients": 2, "batch_size": 64, "local_epochs": 2, "rounds": ROUNDS}


class Base(Task):
    """`twin_loss(model, examples)` is a batch's loss as a plain loop would compute it."""

    def model(self):
        torch.manual_seed(0)
        return self.net()

    def train_data(self, client_id):
        torch.manual_seed(client_id)
        return [self.example(i) for i in range(SIZES[client_id])]

    def test_data(self):
        return self.train_data(0)


def documented(after, **names):
    exec(from_the_docs("own-task.md", after), page := {"torch": torch, "nn": nn, **names})
    return {name: page[name] for name in ("collate", "forward", "loss") if name in page}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(9, 4), nn.LSTM(4, 5), nn.Linear(5, 2)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
        return self.out(self.lstm(packed)[1][0][-1])


class Sequences(Base):
    net, collate = Recurrent, documented("Sequences of unequal length")["collate"]

    def example(self, i):
        return torch.randint(9, (1 + i % 5,)), i % 2

    def twin_loss(self, model, examples):
        ends = [model.lstm(model.embed(tokens))[0][-1] for tokens, _ in examples]
        return cross_entropy(model.out(torch.stack(ends)), torch.tensor([y for _, y in examples]))


def graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.out = GCNConv(3, 5), nn.Linear(5, 2)

        def forward(self, x, edge_index, batch):
            return self.out(global_mean_pool(self.conv(x, edge_index).tanh(), batch))

    def example(self, i):
        nodes = 2 + i % 4
        return Data(torch.randn(nodes, 3), torch.randint(nodes, (2, 5)), y=torch.tensor([i % 2]))

    def twin_loss(self, model, examples):
        scores = torch.cat([model(graph.x, graph.edge_index, None) for graph in examples])
        return cross_entropy(scores, torch.cat([graph.y for graph in examples]))

    members = {"net": Net, "example": example, "twin_loss": twin_loss}
    return type("Graphs", (Base,), members | documented("Graphs, with", Batch=Batch))()


class Keywords(nn.Linear):
    def forward(self, input_ids, attention_mask=1):
        return SimpleNamespace(logits=super().forward(input_ids * attention_mask))


class Rows(Base):
    def net(self):
        return Keywords(4, 3)

    def example(self, i):
        return {"labels": i % 3, "input_ids": torch.randn(4), "attention_mask": [1, 1, 1, i % 2]}

    def twin_loss(self, model, examples):
        inputs = [row["input_ids"] * torch.tensor(row["attention_mask"]) for row in examples]
        labels = torch.tensor([row["labels"] for row in examples])
        return cross_entropy(model(torch.stack(inputs)).logits, labels)


class WantsTheMapping(nn.Linear):
    def forward(self, x):
        return super().forward(x["x"] + x["shift"])


class Mapped(Base):
    def net(self):
        return WantsTheMapping(4, 3)

    def example(self, i):
        return {"x": torch.randn(4), "shift": torch.ones(4) * i / 40}, i % 3

    def twin_loss(self, model, examples):
        return sum(cross_entropy(model(x), torch.tensor(y)) for x, y in examples) / len(examples)


class OneKey(Base):
    """The targets' length is 1, and BatchNorm must update all the same."""

    def net(self):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def example(self, i):
        return torch.randn(4), {"value": torch.randn(1)}

    def loss(self, output, target):
        return mse_loss(output, target["value"])

    def twin_loss(self, model, examples):
        inputs = torch.stack([x for x, _ in examples])
        return mse_loss(model(inputs), torch.stack([y["value"] for _, y in examples]))


class Tupled(OneKey):
    def collate(self, examples):
        inputs, targets = super().collate(examples)
        return inputs, (None, targets["value"])

    def loss(self, output, target):
        return mse_loss(output, target[1])


def plain_loop(task, size=64, epochs=2):
    def loop(model, client, step):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        data = task.train_data(client)
        for start in [*range(0, len(data), size)] * epochs:
            optimizer.zero_grad()
            task.twin_loss(model, data[start : start + size]).backward()
            step(optimizer)

    return loop


TASKS = [Sequences, graphs, Rows, Mapped, OneKey, Tupled]


@each_algorithm
@pytest.mark.parametrize("make", TASKS)
def test_a_task_trains_and_is_scored_like_a_plain_loop(algorithm, make):
    (task := make()).evaluation_batch_size = 7
    result = quick(task, algorithm=algorithm, proximal_mu=MU, **SETTINGS)
    assert_follows(result.state_dict, by_the_papers(algorithm, task.model, plain_loop(task)))
    model = load_model(result.folder, model=task.model())
    expected = task.twin_loss(model, task.test_data()).item()
    assert result.history[-1]["test-loss"] == pytest.approx(expected, rel=1e-10)


@each_algorithm
@pytest.mark.parametrize("make", TASKS)
def test_so_does_our_client_with_a_data_loader(algorithm, make):
    task = make()

    def client(model, i, message, context):
        loader = DataLoader(task.train_data(i), 8)
        own = {"collate": task.collate, "forward": task.forward, "loss": task.loss}
        return TorchClient(model, loader, context=context, momentum=0.9, **own).answer(message)

    expected = by_the_papers(algorithm, task.model, plain_loop(task, size=8, epochs=1))
    assert_follows(in_an_app(algorithm, task.model, client), expected)


def test_a_loaders_batches_are_counted_whatever_it_collates():
    task = Tupled()
    model, data = task.model(), task.train_data(0)
    arrays = TorchClient(model, data).get_parameters({})
    expected = task.twin_loss(model.eval(), data).item()
    uneven = [[0], [*range(1, 20)], [20, 21, 22, 23]]
    for options in (
        {"batch_sampler": uneven},
        {"batch_sampler": BatchSampler(range(24), 5, False)},
    ):
        loader = DataLoader(data, collate_fn=task.collate, **options)
        loss, count, _ = TorchClient(model, loader, loader, loss=task.loss).evaluate(arrays, {})
        assert (loss, count) == (pytest.approx(expected), 24)
        assert loader.collate_fn == task.collate


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * inputs, labels) for inputs, labels in super().__iter__())


class AtOnce(TensorDataset):
    def __getitems__(self, indices):
        return self[indices]


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda data: Doubling(data, 7), 2),
        (lambda data: DataLoader(AtOnce(*data.tensors), 7, collate_fn=lambda batch: batch), 1),
        (lambda data: DataLoader(data, None, sampler=BatchSampler(range(24), 7, False)), 1),
        (lambda data: DataLoader([data[:20], data[20:]], None), 1),
        (lambda data: DataLoader(data, 7, num_workers=1), 1),
    ],
)
def test_and_however_it_makes_them(make, scale):
    model, data = small(), blobs(24, 0)
    client = TorchClient(model, data, make(data))
    expected = cross_entropy(model(scale * data.tensors[0]), data.tensors[1]).item()
    assert client.evaluate(client.get_parameters({}), {})[:2] == (pytest.approx(expected), 24)


def test_a_targets_lists_of_numbers_become_rows():
    _, targets = Rows().collate([(torch.ones(1), {"box": [i, 5, 6]}) for i in range(2)])
    assert targets["box"].tolist() == [[0, 5, 6], [1, 5, 6]]


def test_pytorch_geometrics_loader_needs_no_collate():
    from torch_geometric.loader import DataLoader

    task = graphs()
    model, loader = task.model(), DataLoader(task.test_data(), 5)
    client = TorchClient(model, loader, loader, forward=task.forward)
    expected = task.twin_loss(model, task.test_data()).item()
    assert client.evaluate(client.get_parameters({}), {})[:2] == (pytest.approx(expected), 24)


@each_algorithm
def test_a_detector_trains_on_boxes(algorithm):
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    def net(self):
        backbone = nn.Conv2d(3, 32, 4, 4)
        anchors = AnchorGenerator(((4,),), ((1.0,),))
        return FCOS(
            backbone, 2, min_size=12, max_size=12, anchor_generator=anchors, size_divisible=4
        )

    def train_data(self, client_id):
        torch.manual_seed(client_id)
        boxes = torch.tensor([[0.0, 0, 7, 7], [4, 4, 12, 11]])
        targets = [{"boxes": boxes[:n], "labels": torch.arange(n)} for n in (1, 2, 1)]
        return [(torch.rand(3, 12, 12), target) for target in targets[client_id:]]

    def twin_loss(self, model, examples):
        return sum(model(*map(list, zip(*examples, strict=True))).values())

    members = {"net": net, "train_data": train_data, "twin_loss": twin_loss}
    task = type("Boxes", (Base,), members | documented("Boxes, with"))()
    result = quick(task, algorithm=algorithm, proximal_mu=MU, **SETTINGS)
    expected = by_the_papers(algorithm, task.model, plain_loop(task), sizes=(3, 2))
    assert_follows(result.state_dict, expected, atol=1e-6)  # a part of its loss is in float32


class Pictures(Base):
    def net(self):
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))

    def train_data(self, client_id):
        """As `permute` leaves them, with the channels last in memory."""
        torch.manual_seed(client_id)
        images = torch.rand(1 + client_id, 6, 6, 3).permute(0, 3, 1, 2)
        return TensorDataset(images, torch.rand(len(images), 32))

    def loss(self, output, target):
        return mse_loss(output.view(len(output), -1), target)

    def twin_loss(self, model, examples):
        return self.loss(model(examples[0].contiguous()), examples[1])


def test_a_loss_may_view_feature_maps_and_one_image_has_statistics_of_its_own():
    result = quick(task := Pictures(), **SETTINGS)
    assert_follows(result.state_dict, by_the_papers("fedavg", task.model, plain_loop(task), (1, 2)))


class Head(Blobs):
    def model(self):
        return small()

    def train_data(self, client_id):
        return blobs(SIZES[client_id], client_id)

    def optimizer(self, parameters):
        return [torch.optim.SGD([parameter], 0.01, momentum=0.9) for parameter in parameters[2:]]

    def twin_loss(self, model, examples):
        return cross_entropy(model(examples[0]), examples[1])


@each_algorithm
def test_what_a_tasks_optimizers_do_not_hold_is_frozen(algorithm):
    def make():
        (model := small())[0].requires_grad_(False)
        return model

    result = quick(Head, algorithm=algorithm, proximal_mu=MU, **SETTINGS)
    assert_follows(result.state_dict, by_the_papers(algorithm, make, plain_loop(Head())))


@each_algorithm
def test_bfloat16_trains_and_keeps_its_dtype(algorithm):
    class Narrow(Head):
        optimizer = Task.optimizer

        def model(self):
            return small().bfloat16()

        def train_data(self, client_id):
            inputs, labels = blobs(SIZES[client_id], client_id).tensors
            return TensorDataset(inputs.float(), labels)

        def test_data(self):
            return self.train_data(0)

    settings = SETTINGS | {"learning_rate": 0.2, "momentum": 0}
    result = quick(Narrow, algorithm=algorithm, proximal_mu=MU, **settings)

    def loop(model, client, step):
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for _ in range(2):
            optimizer.zero_grad()
            Head().twin_loss(model, Head().train_data(client).tensors).backward()
            step(optimizer)

    assert {tensor.dtype for tensor in result.state_dict.values()} == {torch.bfloat16}
    found = {name: tensor.double() for name, tensor in result.state_dict.items()}
    # Six steps, each rounded by at most 2**-9 in values below 1. The weights move by over 0.1.
    assert_follows(found, expected := by_the_papers(algorithm, small, loop), atol=6 * 2**-9)
    assert (expected["2.weight"] - small()[2].weight).abs().max() > 0.1


def test_scaffolds_mean_gradient_does_not_stall_in_bfloat16(tmp_path):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    optimizer, arrays = torch.optim.SGD(model.parameters(), 0.0), [torch.zeros(1, 1).numpy()]
    sent = arrays, instruction("scaffold", {"weight": arrays[0]})
    with local_training(model, optimizer, sent, DiskStore(tmp_path)) as training:
        for _ in range(600):  # in bfloat16, 256 + 1 is 256
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
    assert training.parts(1)["control"].tolist() == [1]


def changed(task, **members):
    return type("Changed", (task,), members)


def labelled(target, outputs):
    return changed(
        Base, net=lambda _: nn.Linear(4, outputs), example=lambda *_: (torch.ones(4), target)
    )


def with_a_scheduler(_, parameters):
    return (sgd := torch.optim.SGD(parameters)), torch.optim.lr_scheduler.StepLR(sgd, 1)


def test_a_scripted_model_trains_as_the_plain_one():
    def net(_):
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

    scripted = changed(Blobs, model=lambda _: torch.jit.script(net(_)))
    assert_follows(quick(scripted).state_dict, quick(changed(Blobs, model=net)).state_dict)


def with_buffer(tensor):
    (model := small()).register_buffer("odd", tensor)
    return model


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (changed(Sequences, collate=Task.collate), r"cannot be stacked.*Define collate"),
        (changed(Rows, example=lambda *_: {"a": 1, "b": 2}), r"Of the keys \['a', 'b'\], one must"),
        (changed(Rows, example=lambda *_: (1, 2, 3)), "has 3 parts.*Define collate"),
        (changed(Rows, net=lambda _: small()), "a dict of input_ids, attention_mask.*forward"),
        (changed(Rows, loss=lambda _, *a: cross_entropy(*a)), r"output\.logits"),
        (changed(Head, optimizer=lambda _, p: torch.optim.SparseAdam(p)), "SparseAdam.*Use Adam"),
        (labelled(torch.ones(1), 1), "needs targets that are class numbers"),
        (labelled(torch.ones(3), 3), "needs targets that are class numbers"),
        (labelled("cat", 3), "needs targets that are class numbers"),
        (changed(Head, train_data=lambda *_: DataLoader(blobs(8, 0))), "Return its Dataset"),
        (changed(Head, train_data=lambda *_: blobs(8, 0).tensors), "Return TensorDataset"),
        (changed(Head, optimizer=with_a_scheduler), "gives a scheduler"),
        (changed(Head, optimizer=lambda _, p: torch.optim.LBFGS(p)), "LBFGS has none"),
        (
            changed(Head, optimizer=lambda *_: torch.optim.SGD(small().parameters())),
            "not the model",
        ),
        (changed(Head, model=lambda _: with_buffer(torch.ones(1) * 1j)), "'odd' is complex"),
        (changed(Head, model=lambda _: with_buffer(torch.eye(2).to_sparse())), "'odd' is sparse"),
    ],
)
def test_what_cannot_train_is_refused_with_the_reason_before_round_1(task, message, tmp_path):
    with pytest.raises(FedbloomError, match=message):
        quick(task, algorithm="fedprox", **SETTINGS)
    assert not (tmp_path / "runs").exists()


def test_the_trial_batch_leaves_no_trace_in_the_one_model_that_is_built():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            seen.append(self.calls)
            return super().forward(x)

        def get_extra_state(self):
            return {"note": "not a tensor"}

        def set_extra_state(self, state):
            pass

    seen, built = [], []
    task = changed(Blobs, model=lambda _: built.append(1) or Counting(4, 3))
    quick(task, num_clients=1, rounds=1, batch_size=10)
    assert (len(built), max(seen)) == (1, 2)


def test_every_part_of_a_batch_moves_to_the_device():
    Named, one = namedtuple("Named", "tensor text"), torch.ones(1)
    batch = [{"a": (one, None)}, Named(one, "text"), pack_sequence([one])]
    mapping, named, packed = to_device(batch, torch.device("meta"))
    assert (type(named), type(packed), named.text) == (Named, PackedSequence, "text")
    assert all(tensor.is_meta for tensor in (mapping["a"][0], named.tensor, packed.data))
