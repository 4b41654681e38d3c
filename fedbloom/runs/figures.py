"""Makes and saves a figure: as a file, or as a picture inside a page."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from fedbloom.files import replacing

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label is text, whatever dollar signs it has
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # a browser has fonts for more scripts
}
Warn = Callable[[str], None]


@contextmanager
def blank(size: tuple[float, float]) -> Iterator[tuple[Figure, list[warnings.WarningMessage]]]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FigureCanvasAgg(drawn := Figure(size, dpi=130))
        yield drawn, caught


@contextmanager
def figure(
    path: Path, size: tuple[float, float], warn: Warn, lay_out: bool = True
) -> Iterator[Figure]:
    """A figure that is saved on exit. `warn` hears of characters that the font lacks."""
    with blank(size) as (drawn, caught):
        drawn.set_layout_engine("constrained" if lay_out else None)
        yield drawn
        if lay_out:  # left to `savefig`, all is drawn twice
            ConstrainedLayoutEngine().execute(drawn)
        drawn.set_layout_engine(None)
        with replacing(path) as file:
            drawn.savefig(file, format=path.suffix.removeprefix(".") or "png")
    codes = re.findall(r"Glyph (\d+) ", " ".join(str(warning.message) for warning in caught))
    if missing := "".join(dict.fromkeys(chr(int(code)) for code in codes)):
        warn(
            f"The font lacks {missing[:10]!r}, so {path.name} shows boxes there. Name a font that "
            "has them as font.family in your matplotlibrc."
        )


def as_svg(drawn: Figure) -> bytes:
    """Call it within `blank`."""
    drawn.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()
