"""Rewrites what is derived from `fedbloom.settings`: Flower's run config and the reference table.

Run it after changing a setting. A test fails until you have.
"""

import re
from pathlib import Path

import tomli_w

from fedbloom.settings import DEFAULTS, FREE, Settings

ROOT = Path(__file__).parents[1]


def derived() -> dict[Path, str]:
    """What each file should hold."""
    table = "| Setting | Default | Meaning |\n|---|---|---|\n"
    for field in Settings.model_fields.values():
        default = "" if field.default == "" else f"`{str(field.default).lower()}`"
        name = f"`{field.alias}`{' †' if field.alias in FREE else ''}"
        table += f"| {name} | {default} | {field.description} |\n"
    header = "[tool.flwr.app.config]\n"
    blocks = {
        ROOT / "pyproject.toml": (re.escape(header) + r"(.+\n)*", header + tomli_w.dumps(DEFAULTS)),
        ROOT / "docs/settings.md": (r"\| Setting \| Default .*\n(\|.*\n)*", table),
    }
    return {
        path: re.sub(pattern, lambda _, text=text: text, path.read_text(encoding="utf-8"), count=1)
        for path, (pattern, text) in blocks.items()
    }


if __name__ == "__main__":
    for path, text in derived().items():
        path.write_text(text, encoding="utf-8")
