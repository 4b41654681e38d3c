import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from fedbloom.core import cohorts
from fedbloom.data.partitions import members, partition
from fedbloom.errors import SettingsError
from fedbloom.method import Method
from fedbloom.settings import Settings
from fedbloom.tasks.synthetic import Synthetic


def split(labels, **settings):
    settings = Settings.parse(settings)
    return members(partition(labels, settings), settings.num_clients)


def assert_exact_cover(parts, examples):
    assert sorted(np.concatenate(parts)) == list(range(examples))
    assert all(map(len, parts))


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=200),
    st.integers(1, 60),
    st.sampled_from(["iid", "dirichlet", "quantity"]),
    st.sampled_from([1e-9, 0.01, 0.5, 1e4]),
    st.integers(0, 99),
)
def test_each_example_is_used_once_and_no_client_is_empty(labels, clients, kind, alpha, seed):
    assume(clients <= len(labels))
    settings = {"num_clients": clients, "partition": kind, "alpha": alpha, "seed": seed}
    parts = split(np.array(labels), **settings)
    assert_exact_cover(parts, len(labels))
    assert all(map(np.array_equal, parts, split(np.array(labels), **settings)))


def test_a_tiny_alpha_on_little_data_ends():
    assert_exact_cover(split(np.arange(100) % 10, num_clients=10, alpha=0.01), 100)


@given(st.integers(1, 30), st.integers(1, 10), st.integers(0, 99))
def test_each_client_gets_exactly_its_number_of_labels(clients, each, seed):
    assume(clients * each >= 10)
    labels = np.arange(400) % 10
    parts = split(
        labels, partition="labels", num_clients=clients, labels_per_client=each, seed=seed
    )
    assert_exact_cover(parts, 400)
    assert {len(set(labels[part])) for part in parts} == {each}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_clients": 101}, "only 100 training examples"),
        ({"partition": "labels", "num_clients": 3}, "must be from 4 to 10"),
        ({"partition": "labels", "labels_per_client": 11}, "must be from 2 to 10"),
        ({"partition": "labels", "num_clients": 60}, "too few examples"),
    ],
)
def test_impossible_partitions_are_explained(settings, message):
    with pytest.raises(SettingsError, match=message):
        split(np.arange(100) % 10, **settings)


def test_quantity_has_the_variance_of_a_dirichlet_share():
    # With k = 4 and alpha = 2 a share has the variance (k - 1) / (k^2 (k alpha + 1)) = 1 / 48.
    labels, settings = np.zeros(1000, int), {"partition": "quantity", "num_clients": 4, "alpha": 2}
    shares = [len(p) / 1000 for seed in range(300) for p in split(labels, seed=seed, **settings)]
    assert np.var(shares) == pytest.approx(1 / 48, rel=0.15)


def test_a_smaller_alpha_is_more_skewed():
    labels = np.arange(5000) % 10

    def skew(alpha):
        parts = split(labels, num_clients=10, alpha=alpha)
        return np.mean([np.bincount(labels[part]).max() / len(part) for part in parts])

    assert skew(0.05) > skew(0.5) > skew(1000) == pytest.approx(0.1, abs=0.03)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_nodes_get_work_that_differs_by_at_most_one_client(costs, nodes):
    groups = cohorts.balance(dict(enumerate(costs)), nodes)
    loads = [sum(costs[client] for client in group) for group in groups]
    assert_exact_cover(groups, len(costs))
    assert max(loads) - min(loads) <= max(costs)


def test_cohorts_and_stragglers_have_the_sizes_asked_for():
    method = Method(Settings.parse({"fraction-train": 0.29}))
    cohort = method.cohort(np.arange(100), 1)
    assert len(set(cohort)) == 29
    assert cohort != method.cohort(np.arange(100), 2)
    shares = cohorts.work_shares(cohort[:10], 0.9, np.random.default_rng(0))
    assert sum(0 < share < 1 for share in shares.values()) == 9


def test_synthetic_data_follows_its_recipe_and_is_made_on_demand():
    task = Synthetic(
        Settings.parse({"dataset": "synthetic", "num-clients": 100_000, "synthetic-beta": 4})
    )
    sizes = task.survey_data().sizes
    assert np.median(sizes) == pytest.approx(0.9 * (50 + np.exp(4)), rel=0.03)
    client = int(np.flatnonzero(sizes > 5000)[0])
    inputs, _ = task.train_data(client).fetch(torch.arange(5000))
    np.testing.assert_allclose(inputs.var(0), np.arange(1, 61) ** -1.2, rtol=0.1)
    assert torch.equal(task.train_data(client)[7][0], inputs[7])
    centres = [task.train_data(client)[0][0].mean() for client in range(600)]
    assert np.var(centres) == pytest.approx(4, rel=0.25)
