"""An evaluation gives what one call of the loss on the whole set gives."""

import pytest
import torch
from federations import Blobs, blobs, quick
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fedbloom import simulation
from fedbloom.tasks import metrics
from fedbloom.tasks.objective import Objective

WEIGHTS = torch.tensor([1.0, 1, 20], dtype=torch.float64)


def hot(target):
    return F.one_hot(target, 3).double()


def each_in_turn(output, target):
    """A mean over examples, though each call has another denominator."""
    kept = [(o[: 1 + t], hot(t)[: 1 + t]) for o, t in zip(output, target, strict=True)]
    return sum(F.mse_loss(*pair) for pair in kept) / len(kept)


LOSSES = {
    "plain": F.cross_entropy,
    "weighted": nn.CrossEntropyLoss(WEIGHTS),
    "smoothed": lambda o, t: F.cross_entropy(o, t, WEIGHTS, label_smoothing=0.2),
    "ignored": lambda o, t: F.nll_loss(o.log_softmax(1), t, WEIGHTS, ignore_index=1),
    "soft": lambda o, t: F.cross_entropy(o, hot(t), WEIGHTS),
    "mse": lambda o, t: F.mse_loss(o, hot(t), weight=WEIGHTS[t, None].expand(-1, 3)),
    "l1": lambda o, t: F.l1_loss(o, hot(t), weight=WEIGHTS[t, None].expand(-1, 3)),
    "huber": lambda o, t: F.huber_loss(o, hot(t), weight=WEIGHTS[t, None].expand(-1, 3)),
    "binary": lambda o, t: F.binary_cross_entropy_with_logits(o, hot(t), pos_weight=WEIGHTS),
    "masked": lambda o, t: F.smooth_l1_loss(o[t > 0], hot(t)[t > 0]),
    "summed": lambda o, t: F.cross_entropy(o, t, WEIGHTS, reduction="sum") / len(t),
    "heads": lambda o, t: sum(F.cross_entropy(k * o, t, WEIGHTS) for k in range(4)),
    "sometimes": lambda o, t: (
        F.cross_entropy(o, t) + (F.mse_loss(o[t > 1], hot(t)[t > 1]) if any(t > 1) else 0)
    ),
    "mixed": lambda o, t: (
        0.3 * F.cross_entropy(o, t, WEIGHTS) + F.cross_entropy(-o, t, ignore_index=0) + o.mean()
    ),
}


def scored(loss, order, size, extra=None):
    torch.manual_seed(0)
    model, (inputs, labels) = nn.Linear(4, 3).double(), blobs(30, 0).tensors
    rows = labels.argsort()[list(order)]
    data = TensorDataset(inputs.double()[rows], labels[rows])
    found = metrics.evaluate(Objective(model, loss, None), data, None, size, extra).scores()
    return found, model(inputs.double()).detach(), labels


@pytest.mark.parametrize("name", LOSSES)
@given(order=st.permutations(range(30)), size=st.integers(1, 31))
def test_the_loss_is_the_whole_sets_in_any_order_and_batch_size(name, order, size):
    found, output, labels = scored(LOSSES[name], order, size)
    assert found["loss"] == pytest.approx(LOSSES[name](output, labels).item(), rel=1e-12)


@pytest.mark.parametrize("size", [3, 5, 7, 30])
def test_a_loss_that_loops_over_the_examples_is_a_mean_over_them(size):
    found, output, labels = scored(each_in_turn, range(30), size)
    assert found["loss"] == pytest.approx(each_in_turn(output, labels).item(), rel=1e-12)


def test_so_is_one_whose_factor_is_seen_to_change():
    def loss(output, target):
        return F.cross_entropy(output, target, ignore_index=0) * (target > 0).double().mean()

    found, output, labels = scored(loss, range(30), 7)
    assert found["loss"] == pytest.approx(loss(output, labels).item(), rel=1e-12)


@given(order=st.permutations(range(30)), size=st.integers(1, 31))
def test_so_are_the_metrics(order, size):
    def extra(output, target):
        return {
            "mean": output.mean(),
            "weighted": F.cross_entropy(output, target, WEIGHTS).item(),
            "by-output": output.abs().mean(0),
        }

    found, output, labels = scored(F.cross_entropy, order, size, extra)
    for name, value in extra(output, labels).items():
        expected = value.double().mean().item() if torch.is_tensor(value) else value
        assert found[name] == pytest.approx(expected, rel=1e-12), name


@pytest.mark.usefixtures("doubles")
def test_the_clients_weighted_losses_add_up_to_the_pooled_one():
    class Weighted(Blobs):
        def train_data(self, client_id):
            inputs, labels = blobs(90, client_id).tensors
            return TensorDataset(inputs[labels != client_id], labels[labels != client_id])

        def test_data(self):
            inputs, labels = blobs(90, 9).tensors
            return TensorDataset(inputs[labels.argsort()], labels.sort().values)

        def loss(self, output, target):
            return F.cross_entropy(output, target, WEIGHTS)

    settings = {"task": Weighted, "num_clients": 3, "fraction_evaluate": 1}
    result = quick(**settings)
    with simulation.opened(settings | {"out": "again"}) as (_, experiment):
        held = [experiment.workload.held_out(client) for client in range(3)]
    pooled = [torch.cat(part) for part in zip(*(h.dataset[h.indices] for h in held), strict=True)]
    (model := Weighted().model().eval()).load_state_dict(result.state_dict)
    for column, (x, y) in (("client-loss", pooled), ("test-loss", Weighted().test_data().tensors)):
        each = -model(x).log_softmax(1)[range(len(y)), y]
        expected = (WEIGHTS[y] * each).sum() / WEIGHTS[y].sum()
        assert result.history[-1][column] == pytest.approx(expected.item(), rel=1e-12)


class Ranked(Blobs):
    """Its test set is sorted by class, so most batches have no AUC."""

    evaluation_batch_size = 7

    def test_data(self):
        inputs, labels = blobs(90, 1000).tensors
        return TensorDataset(inputs[labels.argsort()], labels.sort().values)

    def forward(self, model, inputs):
        self.spread = inputs.square().mean(1)
        return model(inputs)

    def metrics(self, output, target):
        pairs = output[target == 0, 0][:, None] > output[target != 0, 0]
        return {
            "auc": pairs.double().mean(),
            "rmse": F.mse_loss(output, hot(target).float()).sqrt(),
            "spread": self.spread.mean(),
        }


def test_a_metric_that_is_no_mean_is_that_of_the_whole_test_set():
    result, (inputs, labels) = quick(Ranked), Ranked().test_data().tensors
    (model := Ranked().model().eval()).load_state_dict(result.state_dict)
    output, row = model(inputs).detach(), result.history[-1]
    assert row["auc"] == pytest.approx(roc_auc_score(labels == 0, output[:, 0]))
    assert row["rmse"] == pytest.approx((output - hot(labels)).square().mean().sqrt().item())
    assert row["spread"] == pytest.approx(inputs.square().mean().item())  # by batch, as it must be


class Guarded(Blobs):
    """Has no metrics for examples of one class, which client 0's and most test batches are."""

    evaluation_batch_size, test_data = 7, Ranked.test_data

    def train_data(self, client_id):
        inputs, labels = blobs(60, client_id).tensors
        return TensorDataset(inputs, labels * bool(client_id))

    def forward(self, model, inputs):
        return {"scores": model(inputs), "more": (inputs,)}

    def loss(self, output, target):
        return F.cross_entropy(output["scores"], target)

    def metrics(self, output, target):
        if len((target == 0).unique()) < 2:
            return {}
        return {"auc": roc_auc_score(target == 0, output["scores"][:, 0])}


@pytest.mark.parametrize("masked", [False, True])
def test_a_metric_counts_only_where_it_is_defined(masked):
    result, (inputs, labels) = (
        quick(Guarded, fraction_evaluate=1, secure_aggregation=masked),
        Guarded().test_data().tensors,
    )
    (model := Guarded().model().eval()).load_state_dict(result.state_dict)
    with simulation.opened({"task": Guarded, "num_clients": 4, "fraction_evaluate": 1}) as (_, run):
        held = [run.workload.held_out(client) for client in (1, 2, 3)]

    def area(x, y):
        return roc_auc_score(y == 0, model(x).detach()[:, 0])

    assert result.history[-1]["auc"] == pytest.approx(area(inputs, labels))
    each = [area(*h.dataset[h.indices]) for h in held]  # of equal sizes
    assert result.history[-1]["client-auc"] == pytest.approx(sum(each) / 3)
