"""`compare`: runs what a comparison still lacks, and has it summed up."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fedbloom import simulation
from fedbloom.comparison import naming, report
from fedbloom.comparison.outcomes import Outcome, groups_of
from fedbloom.comparison.plan import Plan
from fedbloom.comparison.summary import Summary
from fedbloom.comparison.variants import Variant, needs, typed, variants_of
from fedbloom.config import anchored
from fedbloom.engines.pool import Pool
from fedbloom.errors import DivergedError, RunFolderError, SettingsError, listed
from fedbloom.experiment import Experiment
from fedbloom.isolation import isolated
from fedbloom.references import AN_OBJECT, is_instance
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Event, Listener, OnRound, following
from fedbloom.settings import CODE, DEFAULTS, name_of

_REASONS = {
    "fraction-evaluate": "Some runs have personal models, so all are scored at every client.",
    "validation": "Some runs choose by validation examples, so all hold those out.",
}


class _Call(NamedTuple):
    number: str
    variant: Variant
    seed: int
    engine: simulation.Engine


def compare(
    *,
    algorithms: Sequence[Any] | Mapping[str, Any] | None = None,
    seeds: Iterable[int] | None = None,
    sweep: Mapping[str, Any] | None = None,
    grid: Mapping[str, Any] | None = None,
    target: float | None = None,
    engine: str = "local",
    workers: int = 0,
    ray_address: str = "",
    progress: bool = True,
    on_round: OnRound | None = None,
    **settings: Any,
) -> report.Comparison:
    """Run algorithms over seeds, or go on with that. The other keywords are the shared settings.

    `algorithms` is a list of names or objects, or has under each label one of those or a dict of
    settings, with a `grid` and a `sweep` of its own. Each value in `sweep` is a row of the table.
    Of those in `grid`, the best on validation examples is.
    `on_round` gets what it does from `simulate`, and the `run` and `seed` that it is of.
    """
    asked = {
        "algorithms": algorithms,
        "seeds": seeds,
        "sweep": sweep,
        "grid": grid,
        "target": target,
    }
    plan = Plan.parse({name: value for name, value in asked.items() if value is not None})
    base = anchored({k: v for k, v in settings.items() if v is not None}, Path.cwd())
    if single := [name for name in ("algorithm", "seed") if name in base]:
        raise SettingsError(f"compare takes a list as {single[0]}s, in place of {single[0]}.")
    with following(progress, on_round) as listener:
        return run(plan, base, simulation.Engine(engine, ray_address, workers), listener)


def run(
    plan: Plan, base: Mapping[str, Any], engine: simulation.Engine, listener: Listener
) -> report.Comparison:
    if base.get("resume"):
        raise SettingsError("A comparison goes on when it is repeated, so leave resume out.")
    needed = needs(variants := variants_of(plan, base), base)
    # New runs hold out what stored ones did, and release 0.1 held out nothing for its patience.
    kept = {"validation": 0} if _chose_on_the_test_set(variants, base, plan.seeds) else {}
    out = _folder({**base, **({} if kept else needed)})
    needed, base = {k: v for k, v in needed.items() if k not in kept}, {**base, **kept}
    if (out / "config.toml").exists():
        raise RunFolderError(f"{out} is a single run's folder. Choose another `out`.")
    variants = variants_of(plan, {**base, **needed}, lambda v: bool(_begun(out, v, plan.seeds)))
    _check(variants, out, plan.seeds)
    for name in needed:
        listener({"note": _REASONS[name]})
    used = {name for variant in variants for name in (*variant.swept, *variant.tried)}
    varied = (name for own in (plan, *plan.algorithms.values()) for name in own.sweep | own.grid)
    if idle := [*dict.fromkeys(name for name in varied if name not in used)]:
        listener({"note": f"No run uses {listed(idle)}, so it is not varied."})

    # All of one seed come first, so that an early look is fair.
    pairs = [(variant, seed) for seed in plan.seeds for variant in variants]
    outcomes = dict(zip(pairs, _outcomes(pairs, out, engine, listener), strict=True))
    tested = all(run.diverged or run.curve("test", "loss") for run in outcomes.values())
    side = "test" if tested and not any(variant.personal for variant in variants) else "client"
    summary = Summary(groups_of(outcomes, side), side, plan.target)
    shared = {k: v for k, v in base.items() if k not in ("algorithm", "seed", "out")}
    asked = _as_toml(shared | {"compare": plan.as_table()})
    comparison = report.write(out, asked, summary, lambda text: listener({"note": text}))
    listener({"summary": f"\n{comparison}"})
    return comparison


def _folder(base: Mapping[str, Any]) -> Path:
    return Path(base.get("out") or naming.default_folder(base))


def _begun(out: Path, variant: Variant, seeds: list[int]) -> list[int]:
    return [seed for seed in seeds if (out / variant.folder(seed) / "config.toml").exists()]


def _chose_on_the_test_set(
    variants: list[Variant], base: Mapping[str, Any], seeds: list[int]
) -> bool:
    out = _folder(base)
    if "validation" in base or any(variant.tried for variant in variants):
        return False
    stored = (RunFolder(out / v.folder(s)) for v in variants for s in _begun(out, v, seeds))
    return any(s.patience and not s.validation_share for s in map(RunFolder.settings, stored))


def _check(variants: list[Variant], out: Path, seeds: list[int]) -> None:
    """Try a run of each, so that a fault in the last does not show hours later."""
    for variant in variants:
        try:
            if variant.tried and not variant.settings.validation_share:
                raise SettingsError("A grid is chosen on validation examples, but validation is 0.")
            if begun := _begun(out, variant, seeds):
                with _opened(variant, begun[0], RunFolder(out / variant.folder(begun[0]))):
                    continue
            with isolated():
                Experiment.tried(variant.settings.replace(seed=seeds[0]))
        except SettingsError as error:
            error.add_note(f"This stops {variant.name}, so nothing was run.")
            raise


@contextmanager
def _opened(variant: Variant, seed: int, folder: RunFolder) -> Iterator[Experiment]:
    """This also checks a finished run's settings, data and code."""
    begun = (folder.path / "config.toml").exists()
    values = variant.values(seed) | {"resume" if begun else "out": str(folder.path)}
    try:
        with simulation.opened(values) as (_, experiment):
            yield experiment
    except SettingsError as error:
        if begun:
            error.add_note(
                f"{folder.path} is from a comparison with other settings, or whose algorithms or "
                "grids needed other examples held out. Choose another `out`."
            )
        raise


def _as_toml(value: Any, name: str = "") -> Any:
    """A number from the command line as one. No file can make an object again, so none may try."""
    if name in CODE and not isinstance(value, str | list | dict):
        return f"{AN_OBJECT if is_instance(value) else ''}{name_of(value)}"
    if isinstance(value, Mapping):
        return {key: _as_toml(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(item, name) for item in value]
    value = value.item() if hasattr(value, "item") else value  # NumPy's
    return typed(value) if "." in name or DEFAULTS.get(name, "") != "" else value


def _outcomes(
    pairs: list[tuple[Variant, int]], out: Path, engine: simulation.Engine, listener: Listener
) -> Iterator[Outcome]:
    """The first run has all cores, and shows what one takes. The others then run side by side."""
    processes = min(engine.processes(variant.settings) for variant, _ in pairs)
    shared = replace(engine, workers=max(1, processes // max(1, len(pairs) - 1)))
    calls = [
        _Call(f"[{i + 1}/{len(pairs)}]", *pair, shared if i and processes > 1 else engine)
        for i, pair in enumerate(pairs)
    ]
    # A worker never calls the listener, so a new process may take any.
    with closing(Pool(processes, listener, lambda: lambda: print)) as pool:
        pool.may_fork = all(variant.settings.threads == 1 for variant, _ in pairs)
        for outcome, events in pool.map(_reported, (out, os.getpid()), calls):
            for event in events:
                listener(event)
            yield outcome


def _reported(
    listener: Listener, common: tuple[Path, int], call: _Call
) -> tuple[Outcome, list[Event]]:
    """The command's own process shows its runs' progress. A worker brings back what was said."""
    (out, command), events = common, list[Event]()

    def tell(event: Event) -> None:
        event = {**event, "of": {"run": call.variant.name, "seed": call.seed}}
        if os.getpid() == command:
            listener(event)
        elif event.keys() & {"note", "summary", "row"}:
            events.append({**event, "late": True})

    tell({"note": f"{call.number} {call.variant.name}, seed {call.seed}"})
    return _outcome(call, RunFolder(out / call.variant.folder(call.seed)), tell), events


def _outcome(call: _Call, folder: RunFolder, listener: Listener) -> Outcome:
    try:
        with _opened(call.variant, call.seed, folder) as experiment:
            known, ended = Outcome.before(experiment.workload), folder.summary()
            rounds = call.variant.settings.num_server_rounds
            if ended and (ended["status"] != "finished" or ended["rounds"] == rounds):
                listener({"note": f"Already {ended['status']}."})
            else:
                call.engine.run(folder, experiment, listener)
    except DivergedError as error:
        listener({"summary": str(error)})
    return known.after(folder)
