"""A CSV of path, domain, label and perhaps split, as a spreadsheet saves it."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from ltc_scale.data.sharding.sources.tables.columns import find_columns, missing_columns, positions
from ltc_scale.data.sharding.sources.text_files import read_lines
from ltc_scale.errors import UserError

HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"
_MODEL_OUTPUT = re.compile(rb"\W*path\W+(label\W+confidence|guess\W+label)\b")


def csv_rows(
    file: Path, required: Collection[str] = ("path", "domain", "label")
) -> Iterator[tuple[int, dict[str, str]]]:
    """Line numbers and cells by column, without empty rows, comments and repeats of the header.

    The columns are those of path, domain, label and split that the file has. It must have the `required` ones.
    """
    lines = read_lines(file)
    start, delimiter, header = _find_header(file, lines, required)
    columns = find_columns(file, tuple(header))
    body = (line.removesuffix("\n") + "\n" for line in lines)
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


def is_model_output(file: Path) -> bool:
    """Whether it has the header that `predict` or `suggest` writes."""
    with file.open("rb") as opened:
        return bool(_MODEL_OUTPUT.match(opened.read(64)))


def _refuse_misshapen(place: str, cells: list[str], row: dict[str, str], width: int) -> None:
    if any(cell.strip() for cell in cells[width:]):
        raise UserError(f"{place}, has more cells than the header. Put quotes round a cell that holds the separator.")
    if any("\n" in cell for cell in row.values()):
        raise UserError(f"{place}, has a line break inside a cell. Remove it, or close the quotation mark.")


def _find_header(file: Path, lines: Iterator[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter that reveals it, and its cells. Titles may come before it."""
    missing = list(required)
    for number, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line.removesuffix("\n")], delimiter=delimiter, skipinitialspace=True), [])
            missing = min(missing, [column for column in required if not positions(column, cells)], key=len)
            if not missing:
                return number, delimiter, cells
    raise missing_columns(file, missing)
