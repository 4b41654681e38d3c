"""Configures Caddy, which shows the sites only the routes that they need.

The SuperLink serves its control API, with no authentication, on the same port as the fleet API.
Whoever reached that port could stop the run, or register a node.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedbloom.deploy.kit import ServerFile, versions
from fedbloom.errors import SettingsError

MAX_REQUEST = 2**24  # bytes. Flower sends arrays in chunks of 5 MiB
_FLEET = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)


def check_installed() -> None:
    if not shutil.which("caddy"):
        raise SettingsError(
            "The server needs Caddy as its reverse proxy: `apt install caddy`, or "
            "`conda install -c conda-forge caddy`."
        )


def status_path(fingerprint: str) -> str:
    """Where a site with a registered key finds the server's versions."""
    return f"/fedbloom/{fingerprint}"


def config(
    folder: Path, server: ServerFile, link_port: int, fingerprints: Mapping[str, str]
) -> str:
    # The whole request target is matched as it was sent, so no "/../" or encoding gets past.
    exact = {"{http.request.uri}": {"pattern": f"^/v1/fleet/({'|'.join(_FLEET)})$"}}
    tls = {"root_ca_pem_files": [str(folder / "ca.crt")], "server_name": "127.0.0.1"}
    forward = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"127.0.0.1:{link_port}"}],
        "transport": {"protocol": "http", "tls": tls},
    }
    limit = {"handler": "request_body", "max_size": MAX_REQUEST}
    routes: list[Any] = [
        {"match": [{"method": ["POST"], "vars_regexp": exact}], "handle": [limit, forward]}
    ]
    for name, fingerprint in fingerprints.items():
        body = " ".join(f"{key}={value}" for key, value in ({"site": name} | versions()).items())
        handle = [{"handler": "static_response", "body": body}]
        routes.append({"match": [{"path": [status_path(fingerprint)]}], "handle": handle})
    routes.append({"handle": [{"handler": "static_response", "status_code": 403}]})
    front = {
        "listen": [server.model_copy(update={"host": server.listen}).address],
        "protocols": ["h1"],
        "read_header_timeout": "30s",
        "automatic_https": {"disable": True},
        "tls_connection_policies": [{"default_sni": server.host}],
        "routes": routes,
    }
    files = {"certificate": str(folder / "server.pem"), "key": str(folder / "server.key")}
    apps = {"http": {"servers": {"sites": front}}, "tls": {"certificates": {"load_files": [files]}}}
    return json.dumps({"admin": {"disabled": True, "config": {"persist": False}}, "apps": apps})
