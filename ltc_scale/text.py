"""Users' names and text: comparing them, and keeping them text in a message, a file's name or a spreadsheet."""

import csv
import io
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable

Cell = str | int | float | None


def name_key(name: str) -> str:
    """Equal for names that differ only in case, Unicode form, or space against underscore."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def printable(name: str) -> str:
    """File names need not be valid Unicode; JSON and terminals need it."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def some(names: Collection[str], limit: int = 8) -> str:
    shown = ", ".join(list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def safe_name(name: str, unsafe: str = r"[^\w-]", longest: int = 200) -> str:
    """As part of a file's name, in at most `longest` bytes. Stored folders are found by it, so it must not change."""
    return re.sub(unsafe, "_", name).encode()[:longest].decode(errors="ignore")


def distinct_name(name: str, among: Iterable[str], safe: Callable[[str], str] = safe_name) -> str:
    """`safe(name)`, with a mark of its own if another name would share that, even where case is ignored."""
    shared = any(other != name and safe(other).casefold() == safe(name).casefold() for other in among)
    return f"{safe(name)}-{zlib.crc32(printable(name).encode()):08x}" if shared else safe(name)


def split_names(typed: str) -> list[str]:
    """Names between commas. One that holds a comma may stand in double quotes."""
    cells = next(csv.reader([" ".join(typed.splitlines())], skipinitialspace=True)) or [""]
    return [cell.strip(" '\"") for cell in cells]


def join_names(names: Iterable[str]) -> str:
    """What `split_names` reads back."""
    return ",".join('"{}"'.format(name.replace('"', '""')) if "," in name else name for name in names)


def starts_formula(text: str) -> bool:
    return text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))


def path_cell(path: str) -> str:
    """Unlike an apostrophe, this leaves a path that still leads to the file."""
    return f"./{path}" if starts_formula(path) else path


def csv_line(cells: Iterable[Cell]) -> bytes:
    """UTF-8, with a file name's undecodable bytes as escapes."""
    line = io.StringIO()
    csv.writer(line).writerow(f"'{cell}" if isinstance(cell, str) and starts_formula(cell) else cell for cell in cells)
    # The writer quotes only those line breaks that are in its own terminator, so that is changed afterwards.
    return line.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n"
