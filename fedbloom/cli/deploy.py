"""`fedbloom deploy`."""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from fedbloom.cli import options
from fedbloom.errors import SettingsError
from fedbloom.settings import NOT_AT_SITES

_say = partial(print, flush=True)
_CHANGED = (
    "That holds from the server's next start, for a new run. Under secure aggregation, a site "
    "whose folder has been handed over refuses that run until it approves it."
)


def add_to(parent: options.Commands) -> None:
    commands = options.Commands(parent.add("deploy", None, "Train on real machines.", "COMMAND"))

    def add(name: str, function: object, text: str, usage: str = "") -> argparse.ArgumentParser:
        parser = commands.add(name, function, text, f"DIR {usage}")
        parser.add_argument("folder", metavar="DIR", type=lambda path: Path(path).absolute())
        return parser

    usage = "--host HOST --sites A,B,C [options]"
    init = add("init", _init, "Write a kit: a folder for the server, and one for each site.", usage)
    init.add_argument("--host", required=True, help="The server's name or address, for the sites.")
    init.add_argument("--port", type=int, default=9443, help="[9443]")
    init.add_argument("--sites", required=True, metavar="A,B", help="Names, each maybe NAME=DATA.")
    init.add_argument(
        "--own-keys", default="", metavar="A,B", help="Sites that make their own key."
    )
    init.add_argument("--config", type=Path, metavar="FILE", help="A TOML file of settings.")
    text = "Add a site to a kit, and write its folder."
    more = add("add", _add, text, "NAME[=DATA] [options]")
    more.add_argument("site", metavar="NAME[=DATA]")
    more.add_argument("--own-key", action="store_true", help="The site makes its own key.")
    for parser in (init, more):
        parser.add_argument(
            "--dp-budget",
            type=float,
            metavar="X",
            help="A site's epsilon over all runs. [dp-epsilon]",
        )
    add("remove", _remove, "Take a site out of a kit.", "NAME").add_argument("site", metavar="NAME")
    add("status", _status, "On the server: who is online, and how far the run is.")
    approve = add("approve", _approve, "At a site: show the run that it refused, and accept it.")
    approve.add_argument("--yes", action="store_true", help="Do not ask first.")
    add("key", _key, "Make a site's key, in its folder.")
    add("check", _check, "Test a site's plan, data, versions and connection.")
    start = add("start", _start, "Start the server or a site, by its folder.", "[settings]")
    rehearse = add("rehearse", _rehearse, "Run a whole kit on this machine.", "[settings]")
    start.epilog = rehearse.epilog = "The kit's config.toml takes the place of these defaults."
    start.epilog += " A run goes to the server's folder run/."
    for parser in (init, start, rehearse):
        options.add_settings(parser, without=NOT_AT_SITES)


def _init(args: argparse.Namespace) -> None:
    from fedbloom.deploy import kit

    sites = dict(pairs := [*map(_site, options.items(args.sites))])
    if len(sites) < len(pairs):
        raise SettingsError("--sites names a site twice.")
    own_keys = options.items(args.own_keys)
    kit.init(
        args.folder, args.host, args.port, sites, own_keys, options.given(args), args.dp_budget
    )
    _say(f"Wrote {args.folder}. Give each site its own folder; each has a README.txt.")


def _site(text: str) -> tuple[str, str]:
    name, _, data = text.partition("=")
    return name, data and str(Path(data).expanduser().absolute())


def _server(folder: Path) -> Path:
    """The kit's folder will do for the server's."""
    return folder if (folder / "server.toml").exists() else folder / "server"


def _add(args: argparse.Namespace) -> None:
    from fedbloom.deploy import members

    folder = members.add(_server(args.folder), *_site(args.site), args.own_key, args.dp_budget)
    _say(f"Wrote {folder}. {_CHANGED}")


def _remove(args: argparse.Namespace) -> None:
    from fedbloom.deploy import members

    members.remove(_server(args.folder), args.site)
    _say(f"{args.site} is no longer among the sites. {_CHANGED}")


def _status(args: argparse.Namespace) -> None:
    from fedbloom.deploy import status

    _say("\n".join(status.lines(_server(args.folder))))


def _approve(args: argparse.Namespace) -> None:
    from fedbloom.deploy.kit import SiteFile
    from fedbloom.node.plan import Plan

    sys.path.append(str(args.folder))  # for the kit's own modules
    plan = Plan(SiteFile.read(args.folder).site(args.folder))
    asked = plan.waiting()
    _say("\n  ".join(["In the run that was refused:", *plan.differences(asked)]))
    if not (args.yes or sys.stdin.isatty()):
        raise SettingsError("Nothing was approved. Without a terminal, that takes --yes.")
    if not (args.yes or input("Make that the plan? [y/N] ").strip().lower() in ("y", "yes")):
        raise SettingsError("Nothing was approved.")
    plan.approve(asked)
    _say("That is the plan now. Have the server start the run again.")


def _key(args: argparse.Namespace) -> None:
    from fedbloom.deploy import keys, kit

    name = kit.SiteFile.read(args.folder).name
    if (args.folder / "node.key").exists():
        raise SettingsError(f"{args.folder} has a node.key. To make another, remove it first.")
    _say(f"Send {keys.make_site_key(args.folder, name)} to the server, for its folder sites/.")


def _check(args: argparse.Namespace) -> None:
    from fedbloom.deploy import checks

    if not checks.run(args.folder, _say):
        sys.exit(1)


def _start(args: argparse.Namespace) -> None:
    if (args.folder / "server.toml").exists():
        from fedbloom.deploy import server
        from fedbloom.runs.progress import Display

        with closing(Display()) as display:
            server.start(args.folder, options.given(args), display)
    elif not (args.folder / "site.toml").exists():
        raise SettingsError(f"{args.folder} has neither a server.toml nor a site.toml.")
    elif options.given(args):
        raise SettingsError("A site's settings come from its folder and the server, not from here.")
    else:
        from fedbloom.deploy import supernode

        supernode.start(args.folder, _say)


def _rehearse(args: argparse.Namespace) -> None:
    from fedbloom.deploy.rehearsal import rehearse
    from fedbloom.runs.progress import Display

    with closing(Display()) as display:
        rehearse(args.folder, options.given(args), display)
