"""JSON lines: an object for each image, read a line at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

from ltc_scale.data.sharding.sources.tables.columns import cells_by_column
from ltc_scale.data.sharding.sources.text_files import read_lines
from ltc_scale.errors import UserError

MAX_RECORD = 2**20


def json_rows(file: Path) -> Iterator[tuple[int, dict]]:
    for number, line in enumerate(read_lines(file, MAX_RECORD), 1):
        if line.strip():
            yield number, cells_by_column(file, json_object(line, f"{file}, line {number},"))


def json_object(text: str | bytes, place: str) -> dict[str, object]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        example = '{"path": "1.jpg", "domain": "studio", "label": "cat"}'
        raise UserError(f"{place} is not a whole JSON object. Write one for each image, on one line, as {example}.")
    return record
