"""`fedbloom deploy check`: what a site needs before it starts."""

import datetime
import email.utils
import os
import ssl
import sys
from collections.abc import Callable
from pathlib import Path

import httpx

from fedbloom.deploy import keys, proxy
from fedbloom.deploy.kit import SiteFile, versions
from fedbloom.errors import FedbloomError, SettingsError, explained

Say = Callable[[str], None]
_MOST_AHEAD, _MOST_BEHIND = 5, 305  # seconds, within which Flower accepts a signature


class UnreachableError(FedbloomError):
    pass


def run(home: Path, say: Say) -> bool:
    file, sound = SiteFile.read(home), True
    sys.path.append(str(home))  # for the kit's own modules
    for test in (plan, data, key, server):
        try:
            say(f"ok   {test.__name__}: {test(home, file)}")
        except FedbloomError as error:
            say(f"FIX  {test.__name__}: {error}")
            sound = False
    return sound


def plan(home: Path, file: SiteFile) -> str:
    from fedbloom.node.plan import Plan
    from fedbloom.privacy.budget import Budget

    own = Plan(site := file.site(home))
    s = own.settings()
    own.check_terms(s)
    said = [s.task or f"{s.algorithm} with {s.model}"]
    said.append("masked" if s.secure_aggregation else "not masked")
    said.append(f"differential privacy by {s.level}" if s.private else "no differential privacy")
    lines = [f"{', '.join(said)}, and min-examples is {site.min_examples}"]
    if s.level == "example":
        spent = Budget.of(site.state, site.dp_budget, s.dp_delta).spent()
        lines.append(
            f"epsilon {spent:.3g} is spent, and dp-budget is {site.dp_budget or 'not set'}"
        )
    for name, public in own.trusted.sites.items() if s.secure_aggregation else ():
        known = keys.of_public(public)[:16] if public else "that the first run brings"
        lines.append(f"it trusts {name} with the key {known}")
    if (site.state / "asked.json").exists() and (asked := own.differences(own.waiting())):
        lines.append(f"it has refused a run in which {'; '.join(asked)}")
    return "\n     ".join(lines)


def data(home: Path, file: SiteFile) -> str:
    from fedbloom.data import account, declared, fitting
    from fedbloom.node.loaded import Loaded
    from fedbloom.node.plan import Plan

    loaded = Loaded(site := file.site(home), s := Plan(site).settings(), file.client_id)
    with explained(FedbloomError, "The task fails"):
        told, found = loaded.holdings(), loaded.findings()
    fitting.check_declared(told.features | declared.forms(s, list(told.features)), s)
    loaded.check_budget(found.patients)
    return account.of_site(told, found)


def key(home: Path, file: SiteFile) -> str:
    path = home / "node.key"
    if not path.exists():
        raise SettingsError(f"Run `fedbloom deploy key`, and send {file.name}.pub to the server.")
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise SettingsError(f"Others can read {path}. Run `chmod 600` on it.")
    return f"fingerprint {keys.fingerprint(path)[:16]}"


def server(home: Path, file: SiteFile) -> str:
    """By the same library as the SuperNode, and so through the same HTTPS_PROXY."""
    key(home, file)
    trust = ssl.create_default_context(cafile=home / "ca.crt")
    url = f"https://{file.address}{proxy.status_path(keys.fingerprint(home / 'node.key'))}"
    try:
        response = httpx.get(url, verify=trust, timeout=10)
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise SettingsError(
                f"{file.address} is not this kit's server ({error}). Check host and port in "
                "site.toml, and that ca.crt is from the same kit."
            ) from error
        raise UnreachableError(
            f"{file.address} does not answer ({error}). Is the server started, and its port open?"
        ) from error
    told = dict(word.partition("=")[::2] for word in response.text.split())
    if response.status_code != 200 or told.get("site") != file.name:
        raise SettingsError(
            f"The server refuses this key: it is not registered for {file.name}. Unless the site "
            f"has been removed, send it {file.name}.pub, and have it start again."
        )
    for package, ours in versions().items():
        if (theirs := told.get(package)) != ours:
            raise SettingsError(f"Install {package} {theirs!r} like the server, not {ours!r}.")
    there = email.utils.parsedate_to_datetime(response.headers["Date"])
    check_clock((datetime.datetime.now(datetime.UTC) - there).total_seconds() - 0.5)
    return f"{file.address} knows this key, and has the same versions"


def check_clock(ahead: float) -> None:
    """The server tells its time only to the second."""
    if not -_MOST_BEHIND + 0.5 < ahead < _MOST_AHEAD - 0.5:
        raise SettingsError(
            f"This clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the "
            f"server's. Flower accepts up to {_MOST_AHEAD} s ahead and {_MOST_BEHIND} s behind."
        )
