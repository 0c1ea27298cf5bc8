"""CSV in which users' text stays text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable

Cell = str | int | float | None


def starts_formula(text: str) -> bool:
    return text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))


def csv_line(cells: Iterable[Cell]) -> bytes:
    """UTF-8, with a file name's undecodable bytes as escapes."""
    line = io.StringIO()
    csv.writer(line).writerow(f"'{cell}" if isinstance(cell, str) and starts_formula(cell) else cell for cell in cells)
    # The writer quotes only those line breaks that are in its own terminator, so that is changed afterwards.
    return line.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n"
