"""The parser of all commands, and `run`, `resume` and `new`."""

import argparse
from pathlib import Path
from typing import Any

import fedbloom
from fedbloom.cli import deploy, options, results
from fedbloom.settings import Settings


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

    results.add_to(commands)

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

    simulate(engine=args.engine, ray_address=args.ray_address, **given)


def _new(args: argparse.Namespace) -> None:
    from fedbloom.cli.new import create
    from fedbloom.runs.folder import quoted

    create(args.folder)
    print(f"Edit {args.folder / 'task.py'}, or run it now: flwr run {quoted(args.folder)} --stream")
