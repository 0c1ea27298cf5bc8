"""Files with a row for each image: CSV, JSON lines, Parquet, and WebDataset tars, whose samples are rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import SPLIT_NAMES, parse_name
from ltc_scale.data.sharding.sources.listing import Listing
from ltc_scale.data.sharding.sources.locating import on_disk
from ltc_scale.data.sharding.sources.tables.columns import MAYBE_SPLITS, ClassName, NotATableError, missing_columns
from ltc_scale.data.sharding.sources.tables.json_lines import json_rows
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.data.sharding.sources.tables.spreadsheet import csv_rows
from ltc_scale.data.sharding.sources.tables.tars import TAR_SUFFIXES, tar_rows
from ltc_scale.data.sharding.sources.text_files import tidy_label, tidy_path, where
from ltc_scale.errors import UserError
from ltc_scale.text import name_key

WITH_IMAGES = (".parquet", *TAR_SUFFIXES)
_JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_LINES, *WITH_IMAGES)
_NOT_TEXT = re.compile("[\0\x1b\ud800-\udfff]")


class Table(NamedTuple):
    file: Path
    shown_as: str
    """Leads the paths of the images that it holds."""
    starts: list[Path]
    """Where its paths may start."""
    required: tuple[str, ...] = ("path", "domain", "label")
    domain: str | None = None
    split: str = "all"
    """These two serve the rows that give none."""


class _SplitColumn:
    """Finds which of `MAYBE_SPLITS` holds the splits, if any does, as the rows go by."""

    def __init__(self, file: Path) -> None:
        self.file, self.column = file, ""
        self.others: dict[str, tuple[int, str]] = {}

    def split(self, cells: dict[str, object], number: int) -> str | None:
        splits = {column: SPLIT_NAMES.get(_keyword(str(cell))) for column, cell in cells.items()}
        for column, cell in cells.items():
            if splits[column] in ("train", "val", "test"):
                self.column = self.column or column
            elif cell not in (None, "") and splits[column] != "unlabelled":
                self.others.setdefault(column, (number, str(cell)))
        if self.column in self.others:
            line, other = self.others[self.column]
            raise UserError(
                f"{where(self.file, line)}, has '{other}' in the column {self.column}, where other rows have a split. "
                "Write train, val or test, or give the column another heading."
            )
        return splits.get(self.column) or ("unlabelled" if "unlabelled" in splits.values() else None)


def read_table(table: Table, catalogue: Catalogue, scratch: Scratch) -> list[Listing]:
    """One listing for each domain and split. The catalogue gets only notes and the order of classes."""
    file, columns = table.file, set[str]()
    guess = _SplitColumn(file)
    groups: dict[tuple[str, str], Listing] = {}
    for number, cells in _rows(table, catalogue, scratch):
        columns |= cells.keys()
        hints = {column: cells.pop(column) for column in MAYBE_SPLITS if column in cells}
        if hints and "split" not in cells and (hint := guess.split(hints, number)):
            cells["split"] = hint
        row = {column: _text(value, column, file, number) for column, value in cells.items() if column != "file"}
        path, label = tidy_path(row.get("path", "")), row.get("label", "")
        split = _split(row["split"], file, number) if row.get("split") else "train" if "split" in row else table.split
        if (key := (row.get("domain", table.domain or ""), split)) not in groups:
            is_named = not ("domain" in row or "file" in cells or key[0] in table.shown_as.rpartition("/")[0])
            groups[key] = Listing(file, key[0] or None, split, is_named=is_named)
        name = str(label) if isinstance(label, ClassName) else tidy_label(label, file, number, path)
        groups[key].append(cells.get("file") or DiskFile(table.starts[0], path), name, number)
    _refuse_incomplete(table, columns, list(groups.values()))
    for listing in groups.values():
        listing.split = "train" if guess.column and listing.split == "all" else listing.split
    if "label" not in columns:
        catalogue.notes.append(f"{file} has no label, class or cls, so its images are unlabelled.")
    return _located(table, list(groups.values()), catalogue.notes)


def _rows(table: Table, catalogue: Catalogue, scratch: Scratch) -> Iterator[tuple[int, dict]]:
    name = table.file.name.lower()
    if name.endswith(".parquet"):
        from ltc_scale.data.sharding.sources.tables.parquet import parquet_rows

        return parquet_rows(table.file, table.shown_as, table.required, scratch, catalogue.class_order)
    if name.endswith(TAR_SUFFIXES):
        return tar_rows(table.file, table.shown_as, scratch)
    return json_rows(table.file) if name.endswith(_JSON_LINES) else csv_rows(table.file, table.required)


def _text(value: object, column: str, file: Path, number: int) -> str:
    if isinstance(value, dict) and column == "path":
        value = value.get("path")
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, str) and not _NOT_TEXT.search(value):
        return value if isinstance(value, ClassName) else value.strip()
    if value is None or isinstance(value, int | float):
        return "" if value is None else json.dumps(value)
    raise UserError(f"{where(file, number)}, has {ascii(value)[:60]} as its {column}. Give one name or number.")


def _split(cell: str, file: Path, number: int) -> str:
    if split := SPLIT_NAMES.get(_keyword(cell)) or parse_name(cell).split:
        return split
    raise UserError(f"{where(file, number)}, has the split '{cell}'. Write train, val or test.")


@lru_cache
def _keyword(cell: str) -> str:
    return name_key(cell).removesuffix(".")


def _refuse_incomplete(table: Table, columns: set[str], listings: list[Listing]) -> None:
    if not listings:
        raise NotATableError(f"{table.file} has no rows or samples. Add one for each image.")
    if missing := [column for column in table.required if column not in columns]:
        raise missing_columns(table.file, missing)
    for listing in listings:
        for file, line in zip(listing.files, listing.lines, strict=True):
            needs_domain = "domain" in columns or not isinstance(file, DiskFile)
            if not file.path or (needs_domain and not listing.domain):
                lacking = "domain" if file.path else "path"
                raise UserError(f"{where(table.file, line)}, has no {lacking}. Give it one, or delete it.")


def _located(table: Table, listings: list[Listing], notes: list[str]) -> list[Listing]:
    """Under the commonest spelling of each domain, with each domain's paths found together."""
    spellings: Counter[str] = Counter()
    by_domain: dict[str, list[Listing]] = {}
    for listing in listings:
        spellings[listing.domain or ""] += len(listing.files)
        by_domain.setdefault(_keyword(listing.domain or ""), []).append(listing)
    for alike in by_domain.values():
        domain = max((listing.domain or "" for listing in alike), key=spellings.__getitem__) or None
        try:
            _locate(table, alike, domain, notes)
        except UserError:
            for listing in alike:  # Each split may have a folder of its own.
                _locate(table, [listing], domain, notes)
    return listings


def _locate(table: Table, listings: list[Listing], domain: str | None, notes: list[str]) -> None:
    paths = [file.path for listing in listings for file in listing.files if isinstance(file, DiskFile)]
    split = listings[0].split if len(listings) == 1 else None
    found = iter(on_disk(paths, table.file, table.starts, domain, notes, split) if paths else [])
    for listing in listings:
        listing.domain = domain
        listing.files = [next(found) if isinstance(file, DiskFile) else file for file in listing.files]
