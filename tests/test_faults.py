"""Clients that fail in fedbloom's own runs."""

import math
import time
from pathlib import Path

import numpy as np
import pytest
from federations import Blobs, Bowls, blobs, by_messages, quick
from flwr.app import Array
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from fedbloom.engines.local import LocalGrid
from fedbloom.errors import QuorumError
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import RunFolder

ONE_STEP = {"learning_rate": 1, "momentum": 0}  # takes each client to its centre


class Troubled(Bowls):
    """Four clients with the centres 1, 2, 3 and 10. Those in `bad` have `fault` in training."""

    def __init__(self, fault, bad=(1,), spared=0):
        super().__init__([(1, 1), (1, 2), (1, 3), (1, 10)], [1] * 4)
        self.fault, self.bad, self.spared = fault, bad, spared

    def loss(self, output, target):
        loss = super().loss(output, target)
        trial = len(target) == 2
        if not trial and target[0, 1].item() in [self.bowls[client][1] for client in self.bad]:
            self.spared -= 1
            return self.fault(loss) if self.spared < 0 else loss
        return loss


def raises(loss):
    raise ValueError("the scanner is on fire")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raises, "ValueError: the scanner is on fire"),
        (lambda loss: loss * math.nan, "it holds NaN or infinity"),
        (lambda loss: time.sleep(20) or loss, "it took longer than the round-timeout"),
    ],
)
def test_a_failing_client_is_left_out_and_the_others_on_its_node_count(fault, cause):
    result = quick(Troubled(fault), rounds=1, round_timeout=3, **ONE_STEP)
    assert result.state_dict["x"].item() == pytest.approx((1 + 3 + 10) / 3)
    assert (result.history[0]["clients"], result.history[0]["failed"]) == (3, 1)
    assert f"round 1: client 1 is left out: {cause}" in (result.folder / "run.log").read_text()


def test_a_client_whose_data_cannot_be_loaded_is_left_out():
    class Unreadable(Troubled):
        def train_data(self, client_id):
            return super().train_data(client_id) if client_id else Path("absent").read_text()

    result = quick(Unreadable(None, bad=()), **ONE_STEP)
    assert result.state_dict["x"].item() == pytest.approx((2 + 3 + 10) / 3)


def test_debug_raises_the_clients_own_error_at_once():
    with pytest.raises(ValueError, match="on fire"):
        quick(Troubled(raises), debug=True)


def test_half_a_cohort_is_a_quorum():
    assert quick(Troubled(raises, (0, 1)), **ONE_STEP).state_dict["x"].item() == (3 + 10) / 2


def test_without_a_quorum_the_model_stays():
    result = quick(Troubled(raises, (0, 1, 2), spared=3), rounds=3, **ONE_STEP)
    assert result.state_dict["x"].item() == (1 + 2 + 3 + 10) / 4  # from round 1
    assert [(row["clients"], row["failed"]) for row in result.history] == [(4, 0), (0, 3), (0, 3)]


@pytest.mark.parametrize(("rounds", "recorded"), [(10, 2), (1, 1)])
def test_a_run_without_a_quorum_fails_with_the_clients_error(rounds, recorded):
    with pytest.raises(QuorumError, match="Client 0: ValueError: the scanner is on fire"):
        quick(Troubled(raises, range(4)), rounds=rounds, out="run")
    assert len(RunFolder(Path("run")).history()) == recorded
    with pytest.raises(QuorumError):
        quick(Troubled(raises, range(4)), rounds=recorded, resume="run")
    assert not Path("run/model.pt").exists()


@pytest.mark.parametrize(
    ("name", "wrong", "cause"),
    [
        ("hits", np.zeros(7), "has shape (7,), not (3,)"),
        ("true", np.ones(1), "has shape (1,), not (3,)"),  # which NumPy would broadcast
        ("confusion", np.zeros(3), "has shape (3,), not (3, 3)"),
        ("mean.loss", np.zeros(2), "has shape (2,), not ()"),
        ("mean.loss", np.array(np.nan), "NaN or infinity"),
        ("mean.other", np.array("x"), "not real numbers"),
        ("each.loss", np.zeros(5), "has shape (5,), not (1,)"),
        ("predicted", None, "lacks the array 'predicted'"),
    ],
)
def test_a_bad_reply_to_an_evaluation_is_left_out(name, wrong, cause, monkeypatch):
    class Spoils(LocalGrid):
        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            for reply in (r for r in replies if r.metadata.message_type == "evaluate"):
                if reply.metadata.src_node_id == 2:  # the first node, with the first client
                    reply.content["arrays"].pop(name, None)
                    reply.content["arrays"].update({} if wrong is None else {name: Array(wrong)})
            return replies

    class Equal(Blobs):
        def train_data(self, client_id):
            return blobs(20, client_id)

    by_messages(monkeypatch, Spoils, 3)
    result = quick(Equal, rounds=1, num_clients=3, fraction_evaluate=1)
    log = (result.folder / "run.log").read_text()
    assert ("client 0 is left out: in evaluation" in log, cause in log) == (True, True)
    settings = RunFolder(result.folder).settings().replace(task=Equal)
    model, held = Equal().model().eval(), Experiment(settings).workload.held_out
    model.load_state_dict(result.state_dict)
    inputs, labels = default_collate([*held(1), *held(2)])
    assert result.history[0]["client-loss"] == pytest.approx(
        cross_entropy(model(inputs), labels).item()
    )
