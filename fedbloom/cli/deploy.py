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
    add("key", _key, "Make a site's key, in its folder.")
    add("check", _check, "Test a site's data, versions and connection.")
    start = add("start", _start, "Start the server or a site, by its folder.", "[settings]")
    rehearse = add("rehearse", _rehearse, "Run a whole kit on this machine.", "[settings]")
    for parser in (init, start, rehearse):
        options.add_settings(parser, without=NOT_AT_SITES)


def _init(args: argparse.Namespace) -> None:
    from fedbloom.deploy import kit

    pairs = [item.partition("=") for item in options.items(args.sites)]
    sites = {name: data and str(Path(data).expanduser().absolute()) for name, _, data in pairs}
    if len(sites) < len(pairs):
        raise SettingsError("--sites names a site twice.")
    own_keys = options.items(args.own_keys)
    kit.init(args.folder, args.host, args.port, sites, own_keys, options.given(args))
    _say(f"Wrote {args.folder}. Give each site its own folder; each has a README.txt.")


def _key(args: argparse.Namespace) -> None:
    from fedbloom.deploy import keys, kit

    name = kit.SiteFile.read(args.folder).name
    if (args.folder / "node.key").exists():
        raise SettingsError(f"{args.folder} has a node.key. To make another, remove it first.")
    _say(f"Send {keys.make_site_key(args.folder, name)} to the server, for its folder sites/.")


def _check(args: argparse.Namespace) -> None:
    from fedbloom.deploy import supernode

    if not supernode.check(args.folder, _say):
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
