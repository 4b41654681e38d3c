"""Runs what a comparison still lacks, and writes its table and plot."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedbloom import simulation
from fedbloom.comparison.plan import Plan, Trial, default_folder
from fedbloom.comparison.table import Outcome, Table
from fedbloom.engines.pool import Pool
from fedbloom.errors import DivergedError, RunFolderError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.isolation import isolated
from fedbloom.method import method_for
from fedbloom.runs import plots
from fedbloom.runs.folder import RunFolder, write_csv
from fedbloom.runs.progress import Event, Listener
from fedbloom.settings import Settings


def compare(
    plan: Plan, base: Mapping[str, Any], engine: simulation.Engine, listener: Listener
) -> Path:
    trials, out = plan.trials(base), Path(base.get("out") or default_folder(base))
    if by_client := any(map(_has_personal_models, trials)):
        trials = plan.trials({**base, "fraction-evaluate": base.get("fraction-evaluate") or 1.0})
        listener({"note": "Some runs have personal models, so all are scored at the clients."})
    if (out / "config.toml").exists():
        raise RunFolderError(f"{out} is a single run's folder. Choose another `out`.")
    _check([trial for trial in trials if not (out / trial.folder / "config.toml").exists()])
    groups: dict[str, list[Outcome]] = {}
    for trial, outcome in zip(trials, _outcomes(trials, out, engine, listener), strict=True):
        groups.setdefault(trial.group, []).append(outcome.at_clients() if by_client else outcome)

    table = Table.of(groups, plan.target)
    write_csv(out / "summary.csv", [list(table.rows[0]), *(row.values() for row in table.rows)])
    RunFolder(out).write("summary.md", table.markdown())
    curves = {}
    for name, runs in groups.items():
        sound = [run.history for run in runs if not run.diverged]
        lost = f" ({len(runs) - len(sound)} diverged)" * (len(sound) < len(runs))
        curves[name + lost] = sound
    plots.overlay(out / "compare.png", curves, lambda text: listener({"note": text}))
    listener({"summary": f"\n{table.markdown()}\nTable and plot: {out}"})
    return out


def _has_personal_models(trial: Trial) -> bool:
    with suppress(SettingsError), isolated():  # `_check` tells of an error
        return method_for(Settings.parse(trial.settings)).personal
    return False


def _check(trials: list[Trial]) -> None:
    """Try a run of each group, so that a fault in the last does not show hours later."""
    for trial in {trial.group: trial for trial in trials}.values():
        try:
            with isolated():
                Experiment.tried(Settings.parse(trial.settings))
        except SettingsError as error:
            error.add_note(f"This stops {trial.group}, so nothing was run.")
            raise


def _outcomes(
    trials: list[Trial], out: Path, engine: simulation.Engine, listener: Listener
) -> Iterator[Outcome]:
    """The first run has all cores, and shows what one takes. The others then run side by side."""
    settings = [Settings.parse(trial.settings) for trial in trials]
    processes = min(map(engine.processes, settings))
    shared = replace(engine, workers=max(1, processes // max(1, len(trials) - 1)))
    calls = [
        (f"[{i + 1}/{len(trials)}]", trial, shared if i and processes > 1 else engine)
        for i, trial in enumerate(trials)
    ]
    # A worker never calls the listener, so a new process may take any.
    with closing(Pool(processes, listener, lambda: lambda: print)) as pool:
        pool.may_fork = all(s.threads == 1 for s in settings)
        for outcome, events in pool.map(_reported, (out, os.getpid()), calls):
            for event in events:
                listener(event)
            yield outcome


def _reported(
    listener: Listener, common: tuple[Path, int], call: tuple[str, Trial, simulation.Engine]
) -> tuple[Outcome, list[Event]]:
    """The command's own process shows its runs' progress. A worker brings back what was said."""
    (out, command), (number, trial, engine), events = common, call, list[Event]()
    tell = listener if os.getpid() == command else events.append
    tell({"note": f"{number} {trial.group}, seed {trial.settings['seed']}"})
    outcome = _outcome(trial, RunFolder(out / trial.folder), engine, tell)
    return outcome, [event for event in events if event.keys() & {"note", "summary"}]


def _outcome(
    trial: Trial, folder: RunFolder, engine: simulation.Engine, listener: Listener
) -> Outcome:
    begun = (folder.path / "config.toml").exists()
    values = trial.settings | {"resume" if begun else "out": str(folder.path)}
    try:
        # This also checks a finished run's settings, data and code.
        with simulation.opened(values) as (_, experiment):
            ended = folder.summary()
            rounds = values["num-server-rounds"]
            if ended and (ended["status"] != "finished" or ended["rounds"] == rounds):
                listener({"note": f"Already {ended['status']}."})
            else:
                engine.run(folder, experiment, listener)
    except DivergedError as error:
        listener({"summary": str(error)})
    except SettingsError as error:
        if begun:
            error.add_note(f"{folder.path} is from another comparison. Choose another `out`.")
        raise
    return Outcome(folder.history(), (folder.summary() or {}).get("status") == "diverged")
