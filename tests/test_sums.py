from fractions import Fraction

import numpy as np
import pytest
from federations import closed, federation
from hypothesis import given
from hypothesis import strategies as st

from fedbloom import jobs
from fedbloom.core.layout import Layout
from fedbloom.core.reducers import Sum
from fedbloom.core.replies import Reply
from fedbloom.strategies import FedAvg

values = st.floats(-1e3, 1e3, width=32)
clients = st.lists(st.tuples(st.integers(1, 10**5), values, st.integers(0, 10**6)), min_size=1)


@given(clients, values, st.integers(1, 4))
def test_the_running_sum_gives_the_exact_weighted_mean_however_it_is_grouped(replies, x, nodes):
    model, layout, sums = (
        {"w": np.float32([x]), "n": np.array(5)},
        Layout.from_flags("wn", "10"),
        [],
    )
    for node in range(min(nodes, len(replies))):
        partial, counts = Sum(), {}
        for client in range(node, len(replies), nodes):
            counts[client], y, counter = replies[client]
            trained = {"w": np.float32([y]), "n": np.array(counter)}
            partial.add(layout.changes(model, trained), counts[client])
        sums.append(Reply(counts, partial.parts, summed=True))
    weight, counter = closed(federation(FedAvg(), layout), model, sums).values()

    examples = sum(count for count, _, _ in replies)
    means = [sum(r[0] * Fraction(r[i]) for r in replies) / examples for i in (1, 2)]
    assert weight.dtype == np.float32
    assert weight.item() == pytest.approx(float(means[0]), rel=2e-7, abs=1e-9)
    assert counter.dtype == np.int64
    assert abs(counter.item() - means[1]) <= Fraction(1, 2)


def test_unchanged_buffers_come_back_whole():
    model = [np.zeros(1), np.array([2**62 + 1]), np.array([-np.inf, 0.5]), np.array([True, False])]
    model, layout = dict(zip("abcd", model, strict=True)), Layout.from_flags("abcd", "1000")
    moved = closed(
        federation(FedAvg(), layout), model, [Reply({0: 3}, layout.changes(model, model))]
    )
    for before, after in zip(model.values(), moved.values(), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_a_packed_model_comes_back_whole():
    model = [
        np.float32([[1, 2, 3]]).T,
        np.array(7),
        np.float16([0.5]),
        np.zeros((0, 2)),
        np.eye(2) > 0,
    ]
    named = dict(enumerate(model))
    for before, after in zip(model, jobs.unpack(jobs.pack(named), named).values(), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
