"""report.html: one file without scripts, which loads nothing. All that is put in stays text."""

import base64
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

import fedbloom
from fedbloom import files
from fedbloom.config import from_here
from fedbloom.reports.formats import Table, for_html
from fedbloom.runs.folder import quoted

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff;
  max-width: 62rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; line-height: 1.25; margin: 0 0 1rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; break-after: avoid }
p, ul { margin: .5rem 0 }
ul { padding-left: 1.2rem }
.finding { border-left: 4px solid #1c2024; background: #f3f4f6; padding: .5rem 1rem }
.finding p:first-child { font-size: 1.1rem; font-weight: 600 }
.table { overflow-x: auto; margin-bottom: 1.4rem }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #dfe2e6 }
th { vertical-align: bottom; border-bottom-color: #1c2024 }
tr { break-inside: avoid }
.number { text-align: right }
td.number { white-space: nowrap }
td:not(.number) { max-width: 22em }
tr > :first-child { padding-left: 0 }
.caption, footer { font-size: .9rem; color: #555c66; break-after: avoid }
footer { margin-top: 2.5rem }
.pictures { display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start; margin-top: 1rem }
.pictures img { width: 100%; max-width: 29rem; break-inside: avoid }
pre { background: #f3f4f6; padding: .6rem .8rem; font-size: .85rem; white-space: pre-wrap }
@media screen and (max-width: 46rem) {
  table { font-size: .85rem }
  th, td { padding: .3rem }
  .wide thead { display: none }
  .wide table, .wide tbody { display: block }
  .wide tr { display: flex; flex-wrap: wrap; gap: .1rem 1rem; padding: .5rem 0;
    border-top: 1px solid #dfe2e6 }
  .wide td { padding: 0; border: 0; text-align: left; min-width: 0 }
  .wide td:empty { display: none }
  .wide td:first-child { flex: 100%; font-weight: 600; max-width: none }
  .wide td + td::before { content: attr(data-name); display: block; font-size: .75rem;
    color: #555c66 }
}
@media print {
  html { font-size: 13px }
  body { font-size: 1rem; max-width: none; padding: 0 }
  .table { overflow: visible }
  table { font-size: .8rem }
  th, td { padding: .2rem .35rem }
  td.number { white-space: normal }
  td:not(.number) { overflow-wrap: anywhere; min-width: 6em }
  .pictures img { max-width: 48% }
}
"""


def pictures_html(pictures: Mapping[str, bytes]) -> str:
    """PNG or SVG, each under the words that describe it."""
    tags = []
    for words, data in pictures.items():
        kind, text = "png" if data[1:4] == b"PNG" else "svg+xml", base64.b64encode(data).decode()
        tags.append(f'<img alt="{for_html(words)}" src="data:image/{kind};base64,{text}">')
    return f'<div class="pictures">{"".join(tags)}</div>\n'


def paragraphs_html(lines: Iterable[str]) -> str:
    return "".join(f"<p>{for_html(line)}</p>\n" for line in lines)


class Page:
    def __init__(self, title: str, finding: Iterable[str]) -> None:
        self._title = for_html(title)
        self._parts = [f'<div class="finding">\n{paragraphs_html(finding)}</div>\n']

    def section(self, heading: str, *parts: str | Table | Mapping[str, bytes] | None) -> None:
        """Of paragraphs, tables and pictures. One without any is left out."""
        body = "".join(_html(part) for part in parts if part)
        self._parts += [f"<h2>{for_html(heading)}</h2>\n{body}"] if body else []

    def repeating(
        self, command: Iterable[str | Path], settings: Mapping[str, Any], objects: bool = False
    ) -> None:
        words = (quoted(Path(from_here(str(x)))) if isinstance(x, Path) else x for x in command)
        call = "It was given objects in Python, whose arguments no file has. Repeat that call."
        how = _html(call) if objects else _code(" ".join(["fedbloom", *words]))
        self._parts += ["<h2>To repeat it</h2>\n", how]
        self._parts += [_html("These are the settings, as a file has them. The rest are defaults.")]
        text = re.sub(r",\n(?=\])|(?<=\[)\n +", "", tomli_w.dumps(settings))  # a list on one line
        self._parts += [_code(re.sub(r",\n +", ", ", text))]

    def write(self, folder: Path) -> Path:
        made = f"Written by fedbloom {fedbloom.__version__} on {time.strftime('%Y-%m-%d')}."
        files.write(
            path := folder / "report.html",
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            f"<title>{self._title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n"
            f"<h1>{self._title}</h1>\n{''.join(self._parts)}<footer>{made}</footer>\n</body>\n</html>\n",
        )
        return path


def _html(part: str | Table | Mapping[str, bytes]) -> str:
    if isinstance(part, str):
        return paragraphs_html([part])
    return part.html() if isinstance(part, Table) else pictures_html(part)


def _code(text: str) -> str:
    lines = "\n".join(map(for_html, text.rstrip().split("\n")))
    return f"<pre>{lines}</pre>\n"
