"""A CSV of path, domain, label and perhaps split, as a spreadsheet saves it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ltc_scale.data.sharding.catalogue import SPLIT_NAMES, Catalogue
from ltc_scale.data.sharding.sources.text_files import PATH_HEADINGS, on_disk, read_lines, tidy_label, tidy_path
from ltc_scale.errors import UserError
from ltc_scale.text import name_key

HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"
_HEADINGS = {
    "path": PATH_HEADINGS,
    "domain": {"domain", "domainname"},
    "label": {"label", "class", "classname", "category"},
    "split": {"split"},
}
_REQUIRED = ("path", "domain", "label")


def add_spreadsheet(catalogue: Catalogue, file: Path, image_folder: Path) -> None:
    paths, places = [], []
    for line, row in _rows(file):
        for column in ("path", "domain"):
            if not row[column]:
                raise UserError(f"{file}, line {line}, has no {column}. Fill in the cell, or delete the row.")
        split = SPLIT_NAMES.get(_keyword(row.get("split") or "train"))
        if split is None:
            raise UserError(f"{file}, line {line}, has the split '{row['split']}'. Write train, val or test.")
        paths.append(tidy_path(row["path"]))
        places.append((row["domain"], split, tidy_label(row["label"], file, line)))
    if not paths:
        raise UserError(f"{file} has no rows below its header. Add a row for each image.")
    spellings = [domain for domain, _ in Counter(domain for domain, _, _ in places).most_common()]
    usual = {_keyword(domain): domain for domain in reversed(spellings)}
    for image, (domain, split, label) in zip(on_disk(paths, file, [image_folder]), places, strict=True):
        catalogue.add(usual[_keyword(domain)], split, image, label)


@lru_cache
def _keyword(cell: str) -> str:
    return name_key(cell).removesuffix(".")


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Line numbers and cells by column, without empty rows, comments and repeats of the header."""
    lines = read_lines(file)
    start, delimiter, header = _find_header(file, lines)
    columns = {column: _position(file, column, header) for column in _HEADINGS if _positions(column, header)}
    body = (f"{line}\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            row = {column: "".join(cells[position : position + 1]).strip() for column, position in columns.items()}
            is_comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if any(row.values()) and cells != header and not is_comment:
                _refuse_misshapen(f"{file}, line {line}", cells, row, len(header))
                yield line, row
            line = start + reader.line_num + 1
    except csv.Error:
        raise UserError(f"{file}, line {line}, opens a quotation mark that is never closed. Close it.") from None


def _refuse_misshapen(place: str, cells: list[str], row: dict[str, str], width: int) -> None:
    if any(cell.strip() for cell in cells[width:]):
        raise UserError(f"{place}, has more cells than the header. Put quotes round a cell that holds the separator.")
    if any("\n" in cell for cell in row.values()):
        raise UserError(f"{place}, has a line break inside a cell. Remove it, or close the quotation mark.")


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter that reveals it, and its cells. Titles may come before it."""
    missing = list(_REQUIRED)
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            missing = min(missing, [column for column in _REQUIRED if not _positions(column, cells)], key=len)
            if not missing:
                return number, delimiter, cells
    raise UserError(
        f"{file} has no column headed {' or '.join(missing)}. Start it with the row path,domain,label. "
        "For 'path label' lists, give the folder that holds them."
    )


def _positions(column: str, header: list[str]) -> list[int]:
    """A column's own name wins over the other names it may have."""
    keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    names = {column} if column in keys else _HEADINGS[column]
    return [position for position, key in enumerate(keys) if key in names]


def _position(file: Path, column: str, header: list[str]) -> int:
    first, *others = _positions(column, header)
    if others:
        raise UserError(
            f"In {file}, both '{header[first]}' and '{header[others[0]]}' could be the {column} column. "
            f"Head just one of them '{column}'."
        )
    return first
