"""Rewrites what is derived from `fedbloom.settings`: Flower's run config and the reference table.

Run it after changing a setting. A test fails until you have.
"""

import re
from pathlib import Path

import tomli_w

from fedbloom.settings import DEFAULTS, FREE, by_topic

ROOT = Path(__file__).parents[1]


def derived() -> dict[Path, str]:
    """What each file should hold."""
    tables = ""
    for topic, fields in by_topic().items():
        tables += f"### {topic}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        for field in fields:
            default = "" if field.default == "" else f"`{str(field.default).lower()}`"
            name = f"`{field.alias}`{' †' if field.alias in FREE else ''}"
            tables += f"| {name} | {default} | {field.description} |\n"
        tables += "\n"
    header = "[tool.flwr.app.config]\n"
    blocks = {
        ROOT / "pyproject.toml": (re.escape(header) + r"(.+\n)*", header + tomli_w.dumps(DEFAULTS)),
        ROOT / "docs/settings.md": (r"(### .*\n\n\| Setting \| Default .*\n(\|.*\n)*\n)+", tables),
    }
    return {
        path: re.sub(pattern, lambda _, text=text: text, path.read_text(encoding="utf-8"), count=1)
        for path, (pattern, text) in blocks.items()
    }


if __name__ == "__main__":
    for path, text in derived().items():
        path.write_text(text, encoding="utf-8")
