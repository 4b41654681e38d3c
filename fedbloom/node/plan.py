"""A site's plan: what a run must be for the site to take part. It is binding on the server.

config.toml has its settings, and trusted.toml the checksums of its code and the other sites' keys.
What trusted.toml leaves open, as it does in a kit of release 0.1, the first run settles.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel

from fedbloom import files, sources
from fedbloom.config import read_toml
from fedbloom.data.withholding import MOST_SITES
from fedbloom.errors import RefusalError, SettingsError
from fedbloom.node.site import Site
from fedbloom.settings import FREE, NOT_AT_SITES, SITES, Settings, by_name

# What is nobody's business but the machine's on which it is set.
_LOCAL = {*NOT_AT_SITES, "test-data", "test-fraction", "out", "data-dir", "num-clients"}
_LOCAL |= {"device", "threads", "debug", "tensorboard", "min-examples"}
_AUTOMATIC_MODELS = ("mlp", "lenet", "resnet18")
_A_FILE = "a file"


class Trusted(BaseModel):
    code: dict[str, str] = {}  # by module
    sites: dict[str, str] = {}  # the public key of each, or empty text if it is not known yet

    @classmethod
    def read(cls, folder: Path) -> Self:
        with files.reading(path := folder / "trusted.toml"):
            return cls.model_validate(read_toml(path) if path.exists() else {})

    def write(self, folder: Path) -> None:
        files.write(folder / "trusted.toml", tomli_w.dumps(self.model_dump()))


class Asked(Trusted):
    """A run, as the server describes it."""

    settings: dict[str, Any]

    @cached_property
    def run(self) -> Settings:
        return Settings.parse(self.settings)


class Plan:
    def __init__(self, site: Site) -> None:
        self.site, self.trusted = site, Trusted.read(site.home)
        self.written = by_name(read_toml(site.home / "config.toml"))
        self._shared = {name: value for name, value in self.written.items() if name not in _LOCAL}

    def settings(self, clients: int = 0, **free: Any) -> Settings:
        site, clients = self.site, clients or len(self.trusted.sites) or MOST_SITES
        local = {"dataset": SITES, "data-dir": str(site.state), "num-clients": clients}
        own = {name: value for name, value in site.own.items() if name != "weights"}
        if (weights := self._shared.get("weights")) and "weights" in site.own:
            own["weights"] = site.own["weights"]
        elif _kind_of(weights) == _A_FILE:
            raise RefusalError("The run starts from a file of weights: set weights in site.toml.")
        return Settings.stored(
            self._shared | free | local | own | {"min-examples": site.min_examples}
        )

    def admit(self, asked: Asked) -> Settings:
        """The settings to work with. They are the plan's, but for those that are free."""
        if differences := self.differences(asked):
            files.write(self.site.state / "asked.json", asked.model_dump_json(indent=1))
            raise RefusalError(
                f"The run is not this site's plan: {'; '.join(differences)}. To accept it, the "
                "site runs `fedbloom deploy approve` on its folder."
            )
        free = {name: asked.settings[name] for name in FREE if name in asked.settings}
        settings = self.settings(len(asked.sites), **free, validation=asked.run.validation_share)
        if self.site.name not in asked.sites:
            raise RefusalError(f"The run has no site {self.site.name}, which is of another kit.")
        self.check_terms(settings)
        self._check_files(settings, asked)
        self._trust(asked)
        return settings

    def differences(self, asked: Asked) -> list[str]:
        found = [
            f"{name} is {theirs!r} where the plan has {ours!r}"
            for name, (theirs, ours) in self._other_settings(asked).items()
        ]
        if self.trusted.code:
            changed = {name for name, _ in asked.code.items() ^ self.trusted.code.items()}
            found += [f"the code of {name!r} has changed" for name in sorted(changed)]
        if (known := self.trusted.sites) and asked.run.secure_aggregation:
            if sorted(asked.sites) != sorted(known):
                found.append(
                    f"the sites are {sorted(asked.sites)} where the plan has {sorted(known)}"
                )
            renewed = [n for n, key in known.items() if key and asked.sites.get(n, key) != key]
            found += [f"the key of {name!r} has changed" for name in renewed]
        return found

    def approve(self, asked: Asked) -> None:
        try:
            self._check_files(asked.run, asked)
        except RefusalError as error:
            raise SettingsError(f"{error} Nothing was approved.") from None
        values = asked.run.values() | {"validation": asked.run.validation_share}
        written = self.written | {name: values[name] for name in self._other_settings(asked)}
        files.write(self.site.home / "config.toml", tomli_w.dumps(written))
        self._trust(asked)
        (self.site.state / "asked.json").unlink()

    def _trust(self, asked: Asked) -> None:
        """Only a masked run's keys have been checked, or shown."""
        sites = asked.sites if asked.run.secure_aggregation else self.trusted.sites
        if (settled := Trusted(code=asked.code, sites=sites)) != self.trusted:
            settled.write(self.site.home)

    def waiting(self) -> Asked:
        if not (path := self.site.state / "asked.json").exists():
            raise SettingsError(
                f"{self.site.name} has refused no run, so there is none to approve."
            )
        with files.reading(path):
            return Asked.model_validate(json.loads(path.read_bytes()))

    def _other_settings(self, asked: Asked) -> dict[str, tuple[Any, Any]]:
        """The run's value and the plan's, where the server may not choose."""
        plan = Settings.stored(self._shared | {"dataset": SITES, "num-clients": MOST_SITES})
        ours, theirs = plan.values(), asked.run.values()
        # patience is free, but not the examples that it takes. Under privacy they are the server's.
        for values, settings in ((ours, plan), (theirs, asked.run)):
            values["validation"] = 0 if plan.private else settings.validation_share
        for values in (ours, theirs):
            values["weights"] = _kind_of(values["weights"])
        if ours["model"] == "auto" and theirs["model"] in _AUTOMATIC_MODELS:
            theirs["model"] = "auto"
        bound = ours.keys() - FREE - _LOCAL - (self.site.own.keys() - {"weights"})
        if ours["dp-epsilon"] and ours["dp-level"] == "client":  # they decide the noise
            bound.add("num-server-rounds")
        return {n: (theirs[n], ours[n]) for n in ours if n in bound and theirs[n] != ours[n]}

    def _check_files(self, settings: Settings, asked: Asked) -> None:
        if odd := sorted(
            {name for name, _ in sources.of_settings(settings).items() ^ asked.code.items()}
        ):
            raise RefusalError(
                f"The code of {odd[0]!r} at this site is not the server's, or one of them lacks "
                "it. The site must read the new file, and put it in its folder itself."
            )

    def check_terms(self, settings: Settings) -> None:
        """What site.toml demands, whatever has been approved."""
        site = self.site
        if site.require_secure_aggregation and not settings.secure_aggregation:
            raise RefusalError("This site insists on secure-aggregation, in its site.toml.")
        if site.dp_budget and settings.level != "example":
            raise RefusalError("This site has a dp-budget, so it needs dp-level = 'example'.")
        if unnamed := [name for name in settings.unprotected if name not in settings.dp_public]:
            raise RefusalError(
                f"The site's {' and '.join(unnamed)} would leave without noise. The plan must name "
                f"that in dp-public{', or list the classes' if 'classes' in unnamed else ''}."
            )


def _kind_of(weights: Any) -> Any:
    return weights if weights in (None, "", "torchvision") else _A_FILE
