"""Which of a table's columns hold the path, the domain, the label and the split."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path

from ltc_scale.data.sharding.sources.text_files import PATH_HEADINGS
from ltc_scale.errors import UserError
from ltc_scale.text import some

MAYBE_SPLITS = ("subset", "set", "partition", "phase")
"""Columns that give the split only if their values are names of splits."""
HEADINGS = {
    "path": PATH_HEADINGS,
    "domain": {"domain", "domainname"},
    "label": {"label", "labels", "class", "classname", "category", "cls"},
    "split": {"split"},
    **{column: {column} for column in MAYBE_SPLITS},
}


class NotATableError(UserError):
    """The file is sound, but is no table of images."""


class ClassName(str):
    """A label that a file's metadata declares, so that it is a name whatever it looks like."""


def missing_columns(file: Path, missing: Collection[str], found: Collection[str] = ()) -> NotATableError:
    has = f" It has {some(found)}." if found else ""
    return NotATableError(
        f"{file} has no column headed {' or '.join(missing)}.{has} Name its columns path, domain and label. "
        "For 'path label' lists, or files whose names or folders tell their domain, give the folder that holds them."
    )


def positions(column: str, header: Sequence[str]) -> list[int]:
    """A column's own name wins over the other names it may have."""
    keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    names = {column} if column in keys else HEADINGS[column]
    return [position for position, key in enumerate(keys) if key in names]


@lru_cache
def find_columns(file: Path, header: tuple[str, ...], wanted: tuple[str, ...] = tuple(HEADINGS)) -> dict[str, int]:
    """The positions of those that the header has."""
    found = {column: places for column in wanted if (places := positions(column, header))}
    for column, (first, *others) in found.items():
        if others:
            raise UserError(
                f"In {file}, both '{header[first]}' and '{header[others[0]]}' could be the {column} column. "
                f"Head just one of them '{column}'."
            )
    return {column: places[0] for column, places in found.items()}


def cells_by_column(file: Path, record: dict[str, object], wanted: tuple[str, ...] = tuple(HEADINGS)) -> dict:
    values = list(record.values())
    return {column: values[position] for column, position in find_columns(file, tuple(record), wanted).items()}
