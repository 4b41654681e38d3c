"""Makes the strategy that the settings name."""

from typing import Any

from fedbloom import references, strategies
from fedbloom.errors import SettingsError
from fedbloom.settings import Settings

_BUILT_IN = {
    "fedavg": strategies.FedAvg,
    "fedprox": strategies.FedProx,
    "scaffold": strategies.Scaffold,
    "fednova": strategies.FedNova,
}


def strategy_for(settings: Settings) -> strategies.FedAvg:
    name = settings.algorithm
    kind = _BUILT_IN.get(name) or references.find("algorithm", name)
    if not (isinstance(kind, type) and issubclass(kind, strategies.FedAvg)):
        raise SettingsError(f"algorithm: {name} is not a subclass of fedbloom.strategies.FedAvg.")
    options: dict[str, Any] = {
        "server_learning_rate": settings.server_learning_rate,
        "server_momentum": settings.server_momentum,
        "weighting": settings.weighting,
        "quorum": settings.quorum,
    }
    if issubclass(kind, strategies.FedProx):
        options["proximal_mu"] = settings.proximal_mu
    own: dict[str, Any] = {
        key.replace("-", "_"): value for key, value in settings.algorithm_options.items()
    }
    try:
        return kind(**options, **own)
    except TypeError as error:
        raise SettingsError(f"algorithm-options do not fit {name}: {error}.") from error
