from math import fsum
from pathlib import Path

import numpy as np
import pytest
from federations import ALGORITHMS, Blobs, Bowls, blobs, by_messages, distance, quick
from hypothesis import given
from hypothesis import strategies as st
from test_faults import ONE_STEP, Troubled, raises

from fedbloom import jobs
from fedbloom.clients.state import DiskStore
from fedbloom.deploy import keys
from fedbloom.engines.local import LocalGrid
from fedbloom.errors import FedbloomError, QuorumError, RefusalError, SettingsError
from fedbloom.node.identity import SiteIdentity
from fedbloom.privacy import masks, shamir, words
from fedbloom.privacy.masks import Party, Step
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


@pytest.mark.parametrize("stage", ["keys", "share", "mask", "unmask"])
def test_a_dropout_at_any_stage_keeps_scaffolds_invariant(stage, monkeypatch):
    class Drops(LocalGrid):
        lost, stages = None, 0

        def push_messages(self, messages):
            ids, job = super().push_messages(messages), jobs.job_in(messages[0])
            if job.step.get("stage", "keys" if job.masked else "") == stage:
                self.stages += 1
                self.lost = ids[0] if self.stages == 2 else self.lost
            return ids

        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            return [r for r in replies if r.metadata.reply_to_message_id != self.lost]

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


@given(st.lists(st.floats(-1e40, 1e40), min_size=1, max_size=5))
def test_words_add_up_to_the_sum_at_any_scale(values):
    each = [words.encode({"x": value, "n": np.array([3]), "odd": np.nan}) for value in values]
    assert max(abs(part).max() for own in each for part in own.values()) < words.LIMIT
    total = words.decode({name: sum(own[name] for own in each) for name in each[0]})
    assert total["x"].item() == pytest.approx(fsum(values), abs=1e-29, rel=1e-15)
    assert (total["n"].tolist(), np.isnan(total["odd"])) == ([3 * len(values)], True)


@given(st.binary(min_size=32, max_size=32), st.permutations(range(7)), st.integers(2, 7))
def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret, holders, threshold):
    shares = shamir.split(secret, threshold, range(7))
    assert shamir.combine({h: shares[h] for h in holders[:threshold]}) == secret
    with pytest.raises(OverflowError):  # a number of 521 bits, by lot
        shamir.combine({h: shares[h] for h in holders[: threshold - 1]})


def test_a_mask_is_chacha20s_stream_under_all_of_its_key():
    vector = np.zeros(8, np.int64)
    masks._add_mask(vector, bytes(32), 1)
    assert vector.tobytes()[:8].hex() == "76b8e0ada0f13d90"  # RFC 8439, A.1, test vector 1
    masks._add_mask(vector, bytes(31) + b"\1", -1)
    assert vector.all()


class Five:
    """Five sites with real keys, before a server that may cheat."""

    def __init__(self, abouts=(b"",) * 5):
        for i in range(5):
            Path(str(i)).mkdir()
        public = [keys.public(keys.make_site_key(Path(str(i)), "site")) for i in range(5)]
        self.ids = [SiteIdentity(Path(str(i), "node.key"), public) for i in range(5)]
        self.parts = [{"x": np.arange(4) * 10**i} for i in range(5)]
        self.parties = [Party.new(i, about, 3, 0) for i, about in enumerate(abouts)]
        told = {
            i: p.advertise(self.parts[i], self.ids[i]).keys[i] for i, p in enumerate(self.parties)
        }
        self.roster = Step(keys=told, form={"x": (4,)}, threshold=3)

    def share(self, i):
        return self.parties[i].share(self.roster, self.parts[i], self.ids[i]).sealed

    def masked(self):
        sealed = [self.share(i) for i in range(5)]
        self.told = [Step(sealed={u: sealed[u][i] for u in range(5) if u != i}) for i in range(5)]
        return [p.masked(self.told[i], self.parts[i]) for i, p in enumerate(self.parties)]

    def confirm(self, i, survivors):
        return self.parties[i].confirm(Step(survivors=survivors), self.ids[i]).signatures[i]

    def unmask(self, i, signatures):
        return self.parties[i].unmask(Step(signatures=signatures), self.ids[i])


def test_the_sum_of_those_that_stay_is_exact():
    five = Five()
    vectors, survivors = five.masked(), [0, 2, 4]
    signatures = {i: five.confirm(i, survivors) for i in survivors}
    total = sum(vectors[i] for i in survivors)
    masks.unmask(total, five.roster, survivors, {i: five.unmask(i, signatures) for i in survivors})
    assert total.tolist() == [0, 10101, 20202, 30303]


def test_a_site_never_gives_up_both_secrets_of_a_peer():
    five = Five()
    five.masked()
    signatures = {i: five.confirm(i, [0, 1, 2, 3]) for i in range(4)}
    shares = {i: five.unmask(i, signatures).shares for i in range(3)}
    found = [shamir.combine({i: shares[i][peer] for i in range(3)}) for peer in (3, 4)]
    assert found == [five.parties[3].seed, five.parties[4].mask]
    for again in (lambda: five.confirm(0, [0, 1, 2]), lambda: five.unmask(1, signatures)):
        with pytest.raises(RefusalError, match="out of turn"):
            again()


def test_sites_that_are_told_of_different_survivors_give_up_nothing():
    five = Five()
    five.masked()
    stories = [[0, 1, 2], [0, 1, 2], [0, 2, 3], [0, 2, 3], [0, 1, 4]]
    signatures = {i: five.confirm(i, story) for i, story in enumerate(stories)}
    for i in range(5):
        with pytest.raises(RefusalError, match="different survivors"):
            five.unmask(i, signatures)


@pytest.mark.parametrize(
    ("cheat", "fault"),
    [
        (lambda roster: setattr(roster, "threshold", 2), "a threshold of 2 among 5"),
        (
            lambda roster: setattr(roster.keys[1], "mask", bytes(range(32))),
            "client 1 has not signed",
        ),
        (lambda roster: roster.keys.update({5: roster.keys.pop(4)}), "client 5 has not signed"),
        (lambda roster: roster.keys.pop(0), "lacks this node's keys"),
        (lambda roster: roster.form.update(x=(5,)), "another form"),
    ],
)
def test_a_site_leaves_if_the_server_tampers_with_the_roster(cheat, fault):
    five = Five()
    cheat(five.roster)
    with pytest.raises(RefusalError, match=fault):
        five.share(0)


def test_sites_that_were_sent_different_models_do_not_mask_together():
    with pytest.raises(RefusalError, match="client 4 has not signed for the same work"):
        Five([b"one"] * 4 + [b"other"]).share(0)


def test_a_site_does_not_mask_with_too_few_peers():
    five = Five()
    five.share(0)
    with pytest.raises(RefusalError, match="too few nodes left"):
        five.parties[0].masked(Step(sealed={1: five.share(1)[0]}), five.parts[0])


def test_a_tasks_own_metrics_and_the_loss_are_masked_too():
    class Measured(Blobs):
        def metrics(self, output, target):
            return {"first": output[:, 0].mean(), "undefined": np.nan}

    masked, plain = (
        quick(Measured, secure_aggregation=on, fraction_evaluate=1).history[-1]
        for on in (True, False)
    )
    names = ["train-loss", "client-loss", "client-first", "client-accuracy", "client-auroc"]
    assert [masked[name] for name in names] == pytest.approx([plain[name] for name in names])
    assert "worst-client-accuracy" in plain.keys() - masked.keys()
