"""Makes the algorithm that the settings name, with its own defaults where they say "auto"."""

import copy
import inspect
import math
from typing import Any

from fedbloom import references
from fedbloom.core.algorithm import Algorithm
from fedbloom.errors import FedbloomError, SettingsError, one_line
from fedbloom.settings import UNDECLARED, Settings, by_name
from fedbloom.strategies.messages import FLOWERS, refuse_flowers_methods

# Options of an algorithm that are settings too.
_SHARED = ("server_learning_rate", "server_momentum", "weighting", "quorum", "proximal_mu")
# Flower's options that would change a run, and what does their job in ours.
_INSTEAD = {
    **dict.fromkeys(["fraction_train", "min_train_nodes"], "the setting fraction-train"),
    **dict.fromkeys(["fraction_evaluate", "min_evaluate_nodes"], "the setting fraction-evaluate"),
    **dict.fromkeys(["train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"], "Task.metrics"),
    "weighted_by_key": "the setting weighting",
}


def algorithm_for(settings: Settings) -> tuple[Algorithm, Settings]:
    """A new algorithm, and the settings with its values in place of "auto"."""
    found = references.find(settings, "algorithm")
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Algorithm):
        raise SettingsError(
            f"algorithm: {settings.algorithm} is not a subclass of fedbloom.strategies.FedAvg, "
            "whose hooks combine_updates and server_step take the place of Flower's aggregation."
        )
    values = settings.model_dump()
    chosen = {k: values[k] for k in _SHARED if values[k] != "auto" and hasattr(kind, k)}
    options = {name.replace("-", "_"): value for name, value in settings.algorithm_options.items()}
    _refuse_flowers_options(options, settings)
    if twice := [name for name in options if name in _SHARED and hasattr(kind, name)]:
        raise SettingsError(f"algorithm-options: give {twice[0]} as the setting of that name.")
    try:
        if found is kind:
            algorithm, chosen = _constructed(kind, options, chosen)
        else:
            algorithm = _copied(found, options | chosen, chosen)
            if "algorithm" in settings.objects:  # so that config.toml can make it again
                options = {k: v for k, v in _arguments(found).items() if k not in _SHARED}
    except FedbloomError:
        raise
    except Exception as error:
        raise SettingsError(
            f"algorithm: cannot make {kind.__name__} ({one_line(error)})."
        ) from error
    own = {k: v for k in _SHARED if (v := getattr(algorithm, k, None)) is not None}
    own = {k: v for k, v in by_name(own | chosen).items() if hasattr(kind, k.replace("-", "_"))}
    unset = {k: v for k, v in UNDECLARED.items() if settings.values()[k] == "auto"}
    settings = settings.replace(
        **unset | own, algorithm_options=settings.algorithm_options or options
    )
    refuse_flowers_methods(algorithm, "fedbloom's own runs")
    _refuse_flowers_options({**vars(algorithm), **vars(kind)}, settings)
    return algorithm, settings


def _constructed(
    kind: type[Algorithm], options: dict[str, Any], chosen: dict[str, Any]
) -> tuple[Algorithm, dict[str, Any]]:
    taken = inspect.signature(kind.__init__).parameters
    named = {k: taken[k].default for k in _SHARED if k in taken and hasattr(kind, k)}
    named = {
        k: chosen.get(k, getattr(kind, k) if v is inspect.Parameter.empty else v)
        for k, v in named.items()
    }
    try:
        algorithm = kind(**options, **chosen | named)
    except TypeError:  # it gives one of them to its base class itself, or passes nothing on
        algorithm = kind(**options, **named)
    vars(algorithm).update({k: v for k, v in chosen.items() if k not in named})
    return algorithm, chosen | {k: v for k, v in named.items() if v is not None}


def _copied(given: Algorithm, asked: dict[str, Any], chosen: dict[str, Any]) -> Algorithm:
    """A run works on a copy, so that the same object starts each run alike."""
    arguments = chosen | _arguments(given)
    if odd := [name for name in asked if asked[name] != arguments.get(name)]:
        raise SettingsError(
            f"This run has {odd[0]} = {asked[odd[0]]!r}, but its algorithm was not made with that."
        )
    algorithm = copy.deepcopy(given)
    vars(algorithm).update(chosen)
    return algorithm


def _arguments(algorithm: Algorithm) -> dict[str, Any]:
    """What it was made with, as TOML can hold it. Anything else is named by its type."""
    args, kwargs = algorithm._arguments
    names = list(inspect.signature(algorithm.__init__).parameters)  # type: ignore[misc]

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value):
            return list(value)
        fits = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        return value if fits else f"<{type(value).__name__}>"

    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: plain(value) for name, value in given.items() if value is not None}


def _refuse_flowers_options(given: dict[str, Any], settings: Settings) -> None:
    for name, instead in _INSTEAD.items():
        value = given.get(name)
        flowers = getattr(value, "__module__", "").startswith("flwr.")
        # Flower sets a minimum to 0 along with its fraction.
        harmless = (None, FLOWERS[name].default, getattr(settings, name, 0))
        if not flowers and value not in harmless:
            raise SettingsError(
                f"algorithm: Flower's {name} has no effect in fedbloom's own runs. Use {instead}."
            )
