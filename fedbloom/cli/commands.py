"""The commands, but for `deploy`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import fedbloom
from fedbloom.cli import deploy, options
from fedbloom.config import read_toml
from fedbloom.errors import SettingsError, legible
from fedbloom.settings import DEFAULTS, FOR_NEW_DATA, Settings


def parser() -> argparse.ArgumentParser:
    top = options.Parser(prog="fedbloom", description=fedbloom.__doc__)
    top.add_argument("--version", action="version", version=f"fedbloom {fedbloom.__version__}")
    commands = options.Commands(top)

    run = commands.add("run", _run, "Simulate one experiment.", "[CONFIG.toml] [options]")
    run.add_argument("config", nargs="?", type=Path, help="A TOML file of settings.")
    options.add_engine(run)
    options.add_settings(run)

    resume = commands.add("resume", _resume, "Continue or extend a run.", "DIR [options]")
    resume.add_argument("resume", metavar="DIR", help="The run folder.")
    options.add_engine(resume)
    options.add_settings(resume, without=("resume", "out"))

    _add_for_results(commands)

    new = commands.add("new", _new, "Write a Flower app with a task to edit.", "DIR")
    new.add_argument("folder", metavar="DIR", type=Path)

    deploy.add_to(commands)
    return top


def _run(args: argparse.Namespace) -> None:
    given = options.given(args)
    Settings.parse(given)  # before the slow imports
    _simulate(given, args)


def _resume(args: argparse.Namespace) -> None:
    _simulate(options.given(args), args)


def _simulate(given: dict[str, Any], args: argparse.Namespace) -> None:
    from fedbloom.simulation import simulate

    simulate(engine=args.engine, workers=args.workers, ray_address=args.ray_address, **given)


def _new(args: argparse.Namespace) -> None:
    from fedbloom.cli.new import create
    from fedbloom.runs.folder import quoted

    create(args.folder)
    print(f"Edit {args.folder / 'task.py'}, or run it now: flwr run {quoted(args.folder)} --stream")


def _add_for_results(commands: options.Commands) -> None:
    text = "Run algorithms over seeds, and tabulate them."
    compare = commands.add("compare", _compare, text, "[CONFIG.toml] [options]")
    compare.add_argument("config", nargs="?", type=Path, help="Settings, and a [compare] table.")
    compare.add_argument("--algorithms", metavar="A,B", help="[fedavg,fedprox,scaffold,fednova]")
    compare.add_argument("--seeds", metavar="0,1", help="[0,1,2]")
    compare.add_argument(
        "--sweep", action="append", metavar="NAME=A,B", help="A setting's values; may be repeated."
    )
    compare.add_argument(
        "--grid", action="append", metavar="NAME=A,B", help="The same, to report only the best."
    )
    compare.add_argument("--target", metavar="X", help="An accuracy to count rounds to, as 0.9.")
    options.add_engine(compare)
    options.add_settings(compare, without=("resume", "algorithm", "seed"))

    plot = commands.add("plot", _plot, "Overlay the curves of runs.", "DIR [DIR ...] [--out FILE]")
    plot.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="Runs or comparisons.")
    plot.add_argument("--out", type=Path, default=Path("overlay.png"), metavar="FILE")

    predict = commands.add(
        "predict", _predict, "Use a run's model on new data.", "DIR DATA [options]"
    )
    predict.add_argument("folder", type=Path, metavar="DIR", help="A finished run's folder.")
    predict.add_argument("data", type=Path, metavar="DATA", help="A table, a folder or an image.")
    predict.add_argument("--best", action="store_true", help="Use best.pt, not model.pt.")
    predict.add_argument("--client", metavar="NAME", help="Whose model, if each has its own.")
    predict.add_argument("--out", type=Path, metavar="FILE", help="A new CSV; else it is printed.")
    options.add_settings(predict, without=tuple(DEFAULTS.keys() - FOR_NEW_DATA))


def _compare(args: argparse.Namespace) -> None:
    from fedbloom.comparison.plan import OPTIONS, Plan, flat, overridden, with_paths

    if args.config and not args.config.suffix and not args.config.exists():
        raise SettingsError(f"{args.config} is no config file. Join a list with commas: A,B.")
    file = read_toml(args.config) if args.config else {}
    if not isinstance(asked := file.pop("compare", {}), dict):
        raise SettingsError(f"In {args.config}, compare must be a table: [compare].")
    varied = {}
    for kind in ("sweep", "grid"):
        pairs = (text.partition("=") for text in getattr(args, kind) or ())
        varied[kind] = flat({name: options.items(values) for name, _, values in pairs})
    names = None if args.algorithms is None else options.items(args.algorithms)
    given = {*vars(args).keys() & DEFAULTS.keys(), *varied["sweep"], *varied["grid"]}
    asked = overridden(asked, names, given - {OPTIONS})
    for kind, values in varied.items():
        if values:
            values = with_paths(values, Path.cwd()) if args.config else values
            asked[kind] = flat(asked.get(kind, {})) | values
    if args.seeds is not None:
        asked["seeds"] = options.items(args.seeds)
    plan = Plan.parse(asked | ({"target": args.target} if args.target else {}), args.config)
    base = options.given(args, file)

    from fedbloom.comparison import runner
    from fedbloom.runs.progress import following
    from fedbloom.simulation import Engine

    with following(shown=True) as listener:
        runner.run(plan, base, Engine(args.engine, args.ray_address, args.workers), listener)


def _plot(args: argparse.Namespace) -> None:
    from fedbloom.runs import curves, overlay

    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise SettingsError(f"--out must end in .png, .pdf or .svg, not {args.out.name!r}.")
    groups = overlay.groups_in(args.folders)
    curves.save(args.out, curves.of_groups(groups, ["test", "client"]), print)
    print(args.out.absolute())


def _predict(args: argparse.Namespace) -> None:
    from fedbloom.prediction import predict
    from fedbloom.runs.folder import csv_text, write_csv

    if args.out and args.out.exists():
        raise SettingsError(f"{args.out} exists already. Choose another --out.")
    file = "best.pt" if args.best else "model.pt"
    reading = {name: value for name, value in vars(args).items() if name in FOR_NEW_DATA}
    found = predict(args.folder, args.data, file, client=args.client, **reading)
    for note in found.notes:
        print(f"Note: {legible(note)}.", file=sys.stderr)
    rows = found.rows()
    if args.out:
        write_csv(args.out, rows)
        return
    try:
        (text := csv_text(rows, sys.stdout.isatty())).encode(sys.stdout.encoding or "utf-8")
    except UnicodeError:
        raise SettingsError(
            f"The labels cannot be printed in {sys.stdout.encoding}: use --out."
        ) from None
    sys.stdout.write(text)
