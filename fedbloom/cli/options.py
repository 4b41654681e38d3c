"""The settings as command-line options, and a parser whose errors are one helpful line."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from fedbloom.config import anchored, read_toml
from fedbloom.errors import SettingsError, nearest
from fedbloom.settings import DEFAULTS, by_topic


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = super().parse_known_args(args, namespace)
        if flags := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            known = self._option_string_actions
            has_plural = f"{flags[0]}s" in known  # compare has --seeds in place of --seed
            if flags[0].removeprefix("--") in DEFAULTS and not has_plural:
                self.error(f"the setting {flags[0]} does not apply to this command")
            raise SettingsError(f"There is no option {flags[0]}. {nearest(flags[0], known)}")
        return parsed, rest


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        parser.set_defaults(command=lambda _: parser.print_help())
        self._parsers = parser.add_subparsers(metavar="COMMAND", prog=parser.prog)

    def add(self, name: str, function: Any, text: str, usage: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = self._parsers.add_parser(
            name, help=text, description=text, usage=f"%(prog)s {usage}"
        )
        parser.set_defaults(command=function)
        return parser


def add_settings(parser: argparse.ArgumentParser, without: tuple[str, ...] = ("resume",)) -> None:
    for topic, fields in by_topic().items():
        group = parser.add_argument_group(topic)  # an empty one is not shown
        for field in (field for field in fields if field.alias not in without):
            name, default = str(field.alias), field.default
            flags = [f"--{name}", *["--rounds"] * (name == "num-server-rounds")]
            shown = "" if default == "" or default is False else f" [{default}]"
            kind: dict[str, Any] = {"metavar": "X"}
            if isinstance(default, bool):
                kind = {"action": argparse.BooleanOptionalAction}
            text = f"{field.description}{shown}".replace("%", "%%")
            group.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=text, **kind)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        default="local",
        metavar="X",
        help="local: this process and its workers. flower: Flower's engine. [local]",
    )
    parser.add_argument(
        "--workers",
        default=0,
        type=int,
        metavar="N",
        help="At most so many processes train. [one for each core]",
    )
    parser.add_argument(
        "--ray-address",
        default="",
        metavar="HOST:PORT",
        help="Use Flower's engine on this cluster.",
    )


def given(args: argparse.Namespace, file: dict[str, Any] | None = None) -> dict[str, Any]:
    """The config file's settings, whose paths start at that file, and then the options."""
    config: Path | None = getattr(args, "config", None)
    values = {}
    if config:
        values = anchored(read_toml(config) if file is None else file, config.absolute().parent)
    options = {name: value for name, value in vars(args).items() if name in DEFAULTS}
    return values | anchored(options, Path.cwd())


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
