"""The file that a command writes. Unless told to, a command replaces only its own kind of output."""

import argparse
import csv
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ltc_scale.errors import UserError

STORED_SUFFIXES = (".safetensors", ".json", ".jsonl", ".tar", ".npy")
END_BYTES = 2**16
IsOwn = Callable[[Path], bool]
"""Whether an existing file is the command's own kind of output."""


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a file even if it is read-only or not this command's output"
    )


@contextmanager
def output_file(path: Path, is_own: IsOwn, overwrite: bool) -> Iterator[BinaryIO]:
    """Enter this before the work, so that a bad path shows at once. If the block fails, an earlier file stays."""
    from ltc_scale.images.finding import has_image_suffix
    from ltc_scale.storage import replacing

    # `--out *.jpg`, with the output's name forgotten, would cost the user a photo.
    if has_image_suffix(path.name) or path.suffix in STORED_SUFFIXES:
        raise UserError(f"--out {path}: this command writes no {path.suffix} file. Give a name as in its --help.")
    refuse_to_replace(path, is_own, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path.resolve()) as file:
        yield file
        refuse_to_replace(path, is_own, overwrite)  # The user may have saved it during the work.


def refuse_to_replace(path: Path, is_own: IsOwn, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder or a device. Give the name of a file as --out.")
    if overwrite or not path.exists():
        return
    remedy = "Move it, give another --out, or add --overwrite."
    # The system lets root write to any file, so the mode is asked too.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only. {remedy}")
    if path.stat().st_size and not is_own(path):
        raise UserError(f"{path} is not this command's output, or has been edited since. {remedy}")


def csv_like(header: str, row: str) -> IsOwn:
    """A CSV whose rows are all as wide as its header, and match these patterns with their cells joined by tabs.

    A spreadsheet saves numbers and line ends in its own way, so a file that was corrected in one does not pass.
    """

    def is_own(path: Path) -> bool:
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            if file.readline(END_BYTES).endswith("\r\n"):
                return False
            file.seek(0)
            rows = csv.reader(file)
            try:
                headings = next(rows)
                return _matches(header, headings) and all(len(c) == len(headings) and _matches(row, c) for c in rows)
            except csv.Error:
                return False

    return is_own


def _matches(pattern: str, cells: list[str]) -> bool:
    return bool(re.fullmatch(pattern, "\t".join(" ".join(cell.split()) for cell in cells)))


def marked(*marks: bytes) -> IsOwn:
    """A file that has all of these near its start or its end."""

    def is_own(path: Path) -> bool:
        with path.open("rb") as file:
            ends = file.read(END_BYTES)
            file.seek(max(0, path.stat().st_size - END_BYTES))
            ends += file.read()
        return all(mark in ends for mark in marks)

    return is_own
