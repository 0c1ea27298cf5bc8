"""What people type into lists and spreadsheets: the text itself, paths and labels."""

import os
import re
import unicodedata
from pathlib import Path

from ltc_scale.data.sharding.files import MAX_FILE_BYTES, DiskFile
from ltc_scale.errors import UserError

MAX_LINE = 8192
MAX_NAME = 255
PROBED_PATHS = 50
PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagefile", "imagename"}
_NO_LABEL = {"", "-", "-1", "?", "n/a", "#n/a", "na", "nan", "null"}
_FORMULA_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_DECIMAL = re.compile(r"-?[0-9]+([.,]0{1,2}|[.,][0-9]+e[+-]?[0-9]{1,2}|e[+-][0-9]{2})", re.I)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Check that it is the right file.")
    not_text = UserError(f"{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that 'CSV UTF-8'.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def read_lines(path: Path) -> list[str]:
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise UserError(f"{path}, line {number}, is over {MAX_LINE:,} characters long. Give one image a line.")
    return lines


def tidy_path(typed: str) -> str:
    return typed.strip().replace("\\", "/").removeprefix("./")


def tidy_label(typed: str, file: Path, line: int) -> str | None:
    """None for the usual marks of a missing value. Programs often save the label 2 as 2.0 or 2.00E+00."""
    label = typed.strip()
    if len(label) > MAX_NAME:
        raise UserError(f"{file}, line {line}, has a label of over {MAX_NAME} characters. Shorten it.")
    if label in _FORMULA_ERRORS:
        raise UserError(f"{file}, line {line}, has the formula error {label} as its label. Mend or empty the cell.")
    if _DECIMAL.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        label = str(int(number))
    return None if label.lower() in _NO_LABEL else label


def probes(paths: list[str]) -> list[str]:
    """A few paths from all over a list."""
    return paths[:: 1 + len(paths) // PROBED_PATHS]


def on_disk(paths: list[str], listed_in: Path, folders: list[Path]) -> list[DiskFile]:
    """The files, under whichever of `folders` holds most of them."""
    found = {folder: sum(_exists(folder, _as_stored(folder, path)) for path in probes(paths)) for folder in folders}
    folder = max(found, key=found.__getitem__)
    if not found[folder]:
        raise UserError(
            f"The images in {listed_in} cannot be found: there is no {folder / paths[0]}, for one. "
            "Correct the paths, or give the folder that they start from with --from DIR."
        )
    return [DiskFile(folder, _as_stored(folder, path)) for path in paths]


def _as_stored(folder: Path, path: str) -> str:
    """macOS stores accents apart from their letters, and keyboards type them joined."""
    if path.isascii():
        return path
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next((form for form in forms if _exists(folder, form)), path)


def _exists(folder: Path, path: str) -> bool:
    try:
        return os.access(folder / path, os.F_OK)
    except UnicodeEncodeError:
        raise UserError(f"This locale cannot spell the path {path!a}. Set PYTHONUTF8=1 and run again.") from None
