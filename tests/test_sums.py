from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbloom import jobs
from fedbloom.strategies import FedAvg
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.sums import Sum

values = st.floats(-1e3, 1e3, width=32)
clients = st.lists(st.tuples(st.integers(1, 10**5), values, st.integers(0, 10**6)), min_size=1)


@given(clients, values, st.integers(1, 4))
def test_the_running_sum_gives_the_exact_weighted_mean_however_it_is_grouped(replies, x, nodes):
    model, layout = [np.float32([x]), np.array(5)], Layout("10")
    total = Sum()
    for node in range(nodes):
        partial = Sum()
        for client in range(node, len(replies), nodes):
            count, y, counter = replies[client]
            parts = layout.changes(model, [np.float32([y]), np.array(counter)])
            partial.add(parts, count, {client: count})
        total.add(partial.parts, 1, partial.weights)
    weight, counter = FedAvg().advance(model, layout, total)

    examples = sum(count for count, _, _ in replies)
    means = [sum(r[0] * Fraction(r[i]) for r in replies) / examples for i in (1, 2)]
    assert weight.dtype == np.float32
    assert weight.item() == pytest.approx(float(means[0]), rel=2e-7, abs=1e-9)
    assert counter.dtype == np.int64
    assert abs(counter.item() - means[1]) <= Fraction(1, 2)


def test_unchanged_buffers_come_back_whole():
    model = [np.zeros(1), np.array([2**62 + 1]), np.array([-np.inf, 0.5]), np.array([True, False])]
    layout, total = Layout("1000"), Sum()
    total.add(layout.changes(model, model), 3, {0: 3})
    for before, after in zip(model, FedAvg().advance(model, layout, total), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_a_packed_model_comes_back_whole():
    model = [
        np.float32([[1, 2, 3]]).T,
        np.array(7),
        np.float16([0.5]),
        np.zeros((0, 2)),
        np.eye(2) > 0,
    ]
    for before, after in zip(model, jobs.unpack(jobs.pack(model), model), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
