"""Colours that readers with a colour-vision deficiency can tell apart (Okabe and Ito's)."""

from collections.abc import Iterable
from itertools import cycle

PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900", "#8a919c"]
TARGET = "#1c2330"


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(PALETTE), strict=False))


def domain_colours(domains: list[str]) -> dict[str, str]:
    """The target, which is last, has the same colour on every page."""
    return colours_of(domains[:-1]) | {domains[-1]: TARGET}
