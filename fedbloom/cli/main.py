"""Parses the command line, and turns failures into one line and an exit status."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedbloom import __version__
from fedbloom.cli import deploy, options, results
from fedbloom.errors import FedbloomError, SettingsError, one_line
from fedbloom.settings import Settings


def main(argv: Sequence[str] | None = None) -> None:
    args = None
    try:
        args = _parser().parse_args(argv)
        args.command(args)
    except KeyboardInterrupt as stop:
        _leave("Interrupted.", stop, 130)
    except (FedbloomError, OSError) as error:
        if getattr(args, "debug", False):
            raise
        text = str(error) if isinstance(error, FedbloomError) else one_line(error)
        _leave(f"Error: {text}", error, 2 if isinstance(error, SettingsError) else 1)


def _leave(text: str, cause: BaseException, status: int) -> None:
    print(text, *getattr(cause, "__notes__", ()), sep="\n", file=sys.stderr)
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = options.Parser(
        prog="fedbloom", description="FedAvg, FedProx, SCAFFOLD and FedNova for Flower."
    )
    parser.add_argument("--version", action="version", version=f"fedbloom {__version__}")
    commands = options.Commands(parser)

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
    return parser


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
