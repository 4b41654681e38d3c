"""Makes the algorithm that the settings name, with its own defaults where they say "auto"."""

import copy
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

from fedbloom import references
from fedbloom.algorithms import ALGORITHMS
from fedbloom.core.algorithm import Algorithm, check_choices
from fedbloom.core.optimizers import ADAPTIVE_OPTIONS
from fedbloom.errors import SettingsError, explained
from fedbloom.settings import DEFAULTS, UNDECLARED, Settings, by_name
from fedbloom.strategies.messages import refuse_flowers_ways

# Options of an algorithm that are settings too.
_SHARED = ("server_learning_rate", "server_momentum", "weighting", "quorum", "proximal_mu")
# So are these, but the settings keep them as they were given: the algorithm's name says the rest.
AXES = ("server_optimizer", "aggregation", "tolerate", "mixing", "personal")


def algorithm_for(settings: Settings) -> tuple[Algorithm, Settings]:
    """A new algorithm, and the settings with its values in place of "auto"."""
    found, values = references.find(settings, "algorithm"), settings.model_dump()
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Algorithm):
        raise SettingsError(
            f"algorithm: {settings.algorithm} is not a subclass of fedbloom.strategies.FedAvg, "
            "whose hooks combine_updates and server_step take the place of Flower's aggregation."
        )
    shared = [name for name in _SHARED if hasattr(kind, name)]
    chosen = {name: values[name] for name in shared if values[name] != "auto"}
    chosen |= {
        name: values[name] for name in AXES if values[name] != DEFAULTS[name.replace("_", "-")]
    }
    if settings.algorithm in ALGORITHMS:
        _check_preset(settings.algorithm, vars(kind), chosen)
    options = {name.replace("-", "_"): value for name, value in settings.algorithm_options.items()}
    refuse_flowers_ways(kind, options, values)
    with explained(SettingsError, f"algorithm: cannot make {kind.__name__}"):
        if found is kind:
            algorithm, chosen = _constructed(kind, options, chosen, shared)
        else:
            arguments = _arguments(found)
            algorithm = _copied(found, chosen | arguments, options, chosen)
    refuse_flowers_ways(kind, vars(algorithm), values)
    check_choices(algorithm)
    if idle := [name for name in options.keys() & ADAPTIVE_OPTIONS if not takes(settings, name)]:
        raise SettingsError(f"{min(idle)} needs an adaptive server-optimizer, such as adam.")
    own = {k: v for k in shared if (v := chosen.get(k, getattr(algorithm, k))) is not None}
    if found is not kind and "algorithm" in settings.objects:  # so that config.toml can repeat it
        own["algorithm_options"] = {k: v for k, v in arguments.items() if k not in shared}
    if (algorithm.personal != "none" or algorithm.twin) and not settings.private:
        own["fraction_evaluate"] = settings.fraction_evaluate or 1.0  # nothing else can score them
    unset = {name: usual for name, usual in UNDECLARED.items() if settings.values()[name] == "auto"}
    return algorithm, settings.replace(**unset | by_name(own))


def takes(settings: Settings, option: str) -> bool:
    """Whether the algorithm has any use for that option. A user's own is taken to."""
    if settings.algorithm not in ALGORITHMS:
        return True
    kind, option = references.find(settings, "algorithm"), option.replace("-", "_")
    if option in ADAPTIVE_OPTIONS:
        return bool({kind.server_optimizer, settings.server_optimizer} - {"auto", "sgd"})
    return option in vars(kind) and option not in {*vars(Algorithm), *_SHARED}


def _check_preset(algorithm: str, preset: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """With another choice on its own axis, its results would stand under the wrong name."""
    for name in chosen.keys() & preset.keys() & {*AXES}:
        if chosen[name] != preset[name]:
            raise SettingsError(
                f"{algorithm} cannot run with {name.replace('_', '-')} = {chosen[name]!r}: it is "
                f"fedavg with {preset[name]!r}. Choose fedavg."
            )


def _constructed(
    kind: type[Algorithm], options: dict[str, Any], chosen: dict[str, Any], shared: list[str]
) -> tuple[Algorithm, dict[str, Any]]:
    """Also returns the settings that it was given: a constructor may keep one by another name."""
    taken = [p for p in inspect.signature(kind.__init__).parameters.values() if p.name in shared]
    usual = {p.name: getattr(kind, p.name) if p.default is p.empty else p.default for p in taken}
    named = {k: (usual | options | chosen)[k] for k in usual}
    try:
        algorithm = kind(**options | chosen | named)
    except TypeError:  # it gives one of them to its base class itself, or passes nothing on
        algorithm = kind(**options | named)
    vars(algorithm).update({k: v for k, v in chosen.items() if k not in named})
    return algorithm, chosen | {k: v for k, v in named.items() if v is not None}


def _copied(
    given: Algorithm, own: dict[str, Any], options: dict[str, Any], chosen: dict[str, Any]
) -> Algorithm:
    """A run works on a copy, so that the same object starts each run alike."""
    if odd := [f"{k} = {v!r}" for k, v in (options | chosen).items() if v != own.get(k)]:
        raise SettingsError(f"This run has {odd[0]}, but its algorithm has not. Make them agree.")
    vars(algorithm := copy.deepcopy(given)).update(chosen)
    return algorithm


def _arguments(algorithm: Algorithm) -> dict[str, Any]:
    """What it was made with, or given since, as TOML can hold it."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value):
            return list(value)
        fits = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        return value if fits else re.sub(r" at 0x\w+", "", repr(value))

    (args, kwargs), names = algorithm._arguments, inspect.signature(type(algorithm).__init__)
    given = dict(zip([*names.parameters][1:], args, strict=False)) | kwargs
    twin = type(algorithm)(*args, **kwargs)
    since = {k: v for k, v in vars(algorithm).items() if isinstance(v, int | float | str)}
    given |= {k: v for k, v in since.items() if k[0] != "_" and v != getattr(twin, k, None)}
    return {name: plain(value) for name, value in given.items() if value is not None}
