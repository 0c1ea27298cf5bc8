"""What people type into lists and spreadsheets: the text itself, paths and labels."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ltc_scale.data.sharding.files import MAX_FILE_BYTES
from ltc_scale.errors import UserError

MAX_LINE = 8192
MAX_NAME = 255
PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename", "img"}
_NO_LABEL = {"", "-", "-1", "−1", "–1", "?", "n/a", "#n/a"}
_NO_LABEL_OR_A_NAME = {"na", "nan", "null"}
_FORMULA_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_DECIMAL = re.compile(r"-?[0-9]+([.,]0{1,2}|[.,][0-9]+e[+-]?[0-9]{1,2}|e[+-][0-9]{2})", re.I)


def where(file: Path, number: int) -> str:
    name = file.name.lower()
    unit = "row" if name.endswith(".parquet") else "sample" if re.search(r"\.(tar|tgz|tar\.\w+)$", name) else "line"
    return f"{file}, {unit} {number}"


def read_lines(path: Path, longest: int = MAX_LINE) -> Iterator[str]:
    """One at a time, each with its line break."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Check that it is the right file.")
    not_text = UserError(f"{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
                if "\0" in line:
                    raise not_text
                if len(line.removesuffix("\n")) > longest:
                    raise UserError(
                        f"{path}, line {number}, is over {longest:,} characters long. Give one image a line."
                    )
                yield line
    except UnicodeDecodeError:
        raise not_text from None


def tidy_path(typed: str) -> str:
    return typed.strip().replace("\\", "/").removeprefix("./")


def tidy_label(typed: str, file: Path, line: int, path: str = "") -> str | None:
    """None for the usual marks of a missing value, unless a folder in the image's `path` bears that name.

    Programs often save the label 2 as 2.0 or 2.00E+00.
    """
    label = typed.strip()
    if len(label) > MAX_NAME:
        raise UserError(f"{where(file, line)}, has a label of over {MAX_NAME} characters. Shorten it.")
    if label in _FORMULA_ERRORS:
        raise UserError(f"{where(file, line)}, has the formula error {label} as its label. Mend or empty the cell.")
    if _DECIMAL.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        label = str(int(number))
    if label.lower() in _NO_LABEL_OR_A_NAME:
        return label if label.lower() in tidy_path(path).lower().split("/")[:-1] else None
    return None if label.lower() in _NO_LABEL else label
