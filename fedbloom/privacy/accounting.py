"""How much noise a budget needs, and how much of it the rounds so far have spent."""

from fedbloom.privacy.quiet import quiet
from fedbloom.settings import Settings


class Accountant:
    def __init__(self, settings: Settings) -> None:
        import dp_accounting as dp

        def event(multiplier: float, rounds: int) -> object:
            noise = dp.GaussianDpEvent(multiplier)
            sampled = dp.PoissonSampledDpEvent(settings.fraction_train, noise)
            return dp.SelfComposedDpEvent(sampled, rounds)

        self._delta, self._compute = settings.dp_delta, dp.rdp.compute_epsilon
        # It warns of each order that it leaves out, which keeps the bound valid.
        with quiet("absl"):
            self.multiplier: float = settings.dp_noise_multiplier or dp.calibrate_dp_mechanism(
                dp.rdp.RdpAccountant,
                lambda multiplier: event(multiplier, settings.num_server_rounds),
                settings.dp_epsilon,
                settings.dp_delta,
                dp.LowerEndpointAndGuess(0, 1),
            )
            self._round = dp.rdp.RdpAccountant().compose(event(self.multiplier, 1))

    def epsilon(self, rounds: int) -> float:
        return float(self._compute(self._round.orders, rounds * self._round.rdp, self._delta)[0])
