from math import fsum

import numpy as np
import pytest
from federations import ALGORITHMS, Blobs, Bowls, blobs, by_messages, distance, quick
from flwr.common import bytes_to_ndarray
from hypothesis import given
from hypothesis import strategies as st
from test_faults import ONE_STEP, Troubled, raises

from fedbloom.clients.state import DiskStore
from fedbloom.engines import cores
from fedbloom.engines.local import LocalGrid
from fedbloom.errors import FedbloomError, QuorumError, SettingsError
from fedbloom.privacy import masks
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.server.nodes import Nodes


class Lopsided(Blobs):
    def train_data(self, client_id):
        return blobs([10, 300, 50_000][client_id], client_id)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_model_is_the_plain_one_with_10_to_50_000_examples(algorithm):
    settings = {"algorithm": algorithm, "num_clients": 3, "batch_size": 256, "rounds": 3}
    masked = quick(Lopsided, secure_aggregation=True, **settings)
    assert distance(masked.state_dict, quick(Lopsided, **settings).state_dict) < 1e-6
    assert [row["clients"] for row in masked.history] == [3] * 3


def test_the_server_receives_only_masked_vectors(monkeypatch):
    seen = []

    class Watched(LocalGrid):
        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            for content in (reply.content for reply in replies):
                assert not any(content.array_records.values())
                for record in content.config_records.values():
                    seen.extend(map(bytes_to_ndarray, record.get("masked_params", [])[1:]))
            return replies

    monkeypatch.setattr(cores, "LocalGrid", Watched)
    quick(algorithm="scaffold", secure_aggregation=True, rounds=1)
    assert [vector.size for vector in seen] == [2 * (83 + 83 + 17)] * 4  # update, variate, buffers
    # Unmasked values would all be near 2^29; masked ones fill the modulus, 2^33.
    assert np.std(np.concatenate(seen) / 2**33) == pytest.approx(12**-0.5, rel=0.1)


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_a_dropout_at_any_stage_keeps_scaffolds_invariant(stage, monkeypatch):
    class Drops(LocalGrid):
        lost, stages = None, 0

        def push_messages(self, messages):
            ids = super().push_messages(messages)
            if any(r.get("stage") == stage for r in messages[0].content.config_records.values()):
                self.stages += 1
                self.lost = ids[0] if self.stages == 2 else self.lost
            return ids

        def pull_messages(self, message_ids):
            return [
                r
                for r in super().pull_messages(message_ids)
                if r.metadata.reply_to_message_id != self.lost
            ]

    by_messages(monkeypatch, Drops)
    monkeypatch.setattr(Nodes, "time_for", lambda *_: 0)
    counts = [3, 1, 2, 2]
    task = Bowls([(1, 0), (3, 4), (2, -1), (1, 6)], counts)
    result = quick(task, algorithm="scaffold", secure_aggregation=True)
    assert [row["clients"] for row in result.history] == [4, 4 if stage == "unmask" else 3]
    saved, states = (
        Checkpoint.load(result.folder / "checkpoint/state.npz"),
        result.folder / "checkpoint/clients",
    )
    versions = zip(saved.server["version-clients"], saved.server["versions"], strict=True)
    total = sum(counts[c] * DiskStore(states / str(c)).load(v)["control"] for c, v in versions)
    assert saved.state["control-sum"] == pytest.approx(total, abs=1e-12)


def test_failing_clients_drop_out_down_to_a_majority():
    settings = {"secure_aggregation": True, "rounds": 1, **ONE_STEP}
    assert quick(Troubled(raises), **settings).state_dict["x"].item() == pytest.approx(14 / 3)
    with pytest.raises(QuorumError, match=r"needs 3 of the 4 nodes.*on fire"):
        quick(Troubled(raises, (0, 1)), **settings)


def test_a_value_beyond_the_range_is_an_error_not_clipped():
    task, settings = Bowls([(1, 0), (1, 100)]), {"num_clients": 2, "secure_aggregation": True}
    with pytest.raises(FedbloomError, match="Raise secure-range"):
        quick(task, **settings, **ONE_STEP)
    result = quick(task, secure_range=200, **settings, **ONE_STEP)
    assert result.state_dict["x"].item() == pytest.approx(50)


def test_one_client_a_round_is_refused():
    with pytest.raises(SettingsError, match="two or more clients"):
        quick(secure_aggregation=True, fraction_train=0.25)


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5))
def test_digits_add_up_to_the_sum_at_any_scale(values):
    digits = [masks.to_digits(np.array([value])) for value in values]
    assert np.abs(digits).max() < masks.LIMIT
    assert masks.from_digits(sum(digits)).item() == pytest.approx(fsum(values), abs=1e-27)
