"""Figures in one style, as SVG whose text stays text: the viewer's fonts then cover any script."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from ltc_scale.images.cleaning import open_image

STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "ltc-scale",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
LABEL_LENGTH = 20
THUMBNAIL = 96
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Okabe and Ito's, which readers with a colour-vision deficiency can tell apart.
PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900", "#8a919c"]
TARGET = "#1c2330"


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """In inches. Save it inside the block."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure((width, height), dpi=150, layout="constrained")


def svg(figure: Figure) -> bytes:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return NOT_IN_XML.sub("\ufffd", text.getvalue()).encode()


def shortened(name: str) -> str:
    """A long label would squeeze the plot away."""
    return name if len(name) <= LABEL_LENGTH else f"{name[: LABEL_LENGTH - 1]}…"


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(PALETTE), strict=False))


def domain_colours(domains: list[str]) -> dict[str, str]:
    """The target, which is last, has the same colour on every page."""
    return colours_of(domains[:-1]) | {domains[-1]: TARGET}


def thumbnail(content: bytes) -> bytes:
    image, buffer = open_image(content, THUMBNAIL), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
