"""How much privacy noisy steps spend, and how much noise a budget needs.

The bound is that of the privacy loss distribution, which is tight. The Rényi bound says how finely
to compute it, and stands in for it where the noise is too small to protect anyone.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from fedbloom.privacy.quiet import quiet

_HOPELESS = 200  # an epsilon by the Rényi bound. The other would take gigabytes to compute
_CLOSE = 1.001  # how near a multiplier comes to the least that would do


class Steps(NamedTuple):
    """Gaussian noise on the sum of a Poisson sample, so many times."""

    rate: float
    multiplier: float
    times: int


def epsilon(spent: Iterable[Steps], delta: float) -> float:
    if not (spent := [steps for steps in spent if steps.times]):
        return 0.0
    if (rough := renyi_epsilon(spent, delta)) > _HOPELESS or not rough:
        return rough
    # The error grows with the number of steps, and the time with the number of intervals.
    interval = 4.0 ** math.floor(math.log(rough / 100 / sum(s.times for s in spent) ** 0.5, 4))
    each = [_loss(s.rate, s.multiplier, max(interval, 1e-5)).self_compose(s.times) for s in spent]
    whole = reduce(lambda one, other: one.compose(other), each)
    return min(rough, float(whole.get_epsilon_for_delta(delta)))


def renyi_epsilon(spent: Iterable[Steps], delta: float) -> float:
    import dp_accounting as dp

    orders = dp.rdp.RdpAccountant().orders
    total = sum(steps.times * _renyi(steps.rate, steps.multiplier) for steps in spent)
    return float(dp.rdp.compute_epsilon(orders, total, delta)[0])


@lru_cache(256)
def multiplier_for(budget: float, delta: float, rate: float, times: int) -> float:
    """The least noise with which so many steps spend no more than the budget."""
    return _least(lambda multiplier: epsilon([Steps(rate, multiplier, times)], delta), budget)


def multiplier_of_release_0_1(budget: float, delta: float, rate: float, times: int) -> float:
    import dp_accounting as dp

    def event(multiplier: float) -> object:
        sampled = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
        return dp.SelfComposedDpEvent(sampled, times)

    with quiet("absl"):
        search = dp.LowerEndpointAndGuess(0, 1)
        return float(dp.calibrate_dp_mechanism(dp.rdp.RdpAccountant, event, budget, delta, search))


def _least(spends: Callable[[float], float], budget: float) -> float:
    from scipy.optimize import brentq

    low = high = 2.0
    while spends(high) > budget:
        low, high = high, 2 * high
    while low == high or spends(low) <= budget:
        low, high = low / 1.5, low
    found = float(brentq(lambda m: math.log(max(spends(m), 1e-9) / budget), low, high, rtol=2e-4))
    while spends(found) > budget:
        found *= _CLOSE
    return found


@lru_cache(256)
def _renyi(rate: float, multiplier: float) -> Any:
    import dp_accounting as dp

    with quiet("absl"):  # it warns of each order that it leaves out, which keeps the bound valid
        event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
        return dp.rdp.RdpAccountant().compose(event).rdp


@lru_cache(64)
def _loss(rate: float, multiplier: float, interval: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=interval
    )
