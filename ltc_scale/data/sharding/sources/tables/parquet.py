"""Parquet as Hugging Face writes it: images or their paths in a column, and class names in the schema's metadata."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from ltc_scale.data.sharding.sources.tables.columns import MAYBE_SPLITS, ClassName, find_columns, missing_columns
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.data.sharding.sources.text_files import where
from ltc_scale.errors import UserError

ROWS_AT_A_TIME = 16
BUFFER_BYTES = 2**20


def parquet_rows(
    file: Path, shown_as: str, required: Collection[str], scratch: Scratch, class_order: list[str]
) -> Iterator[tuple[int, dict]]:
    """Adds the classes that the file declares to `class_order`."""
    try:
        # With these, a row group is read page by page, however large it is.
        with ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as table:
            columns = _columns(file, table.schema_arrow)
            if missing := [column for column in required if column not in columns]:
                raise missing_columns(file, missing, table.schema_arrow.names)
            names = {column: _declared_names(table.schema_arrow, heading) for column, heading in columns.items()}
            class_order += names.get("label", [])
            batches = table.iter_batches(ROWS_AT_A_TIME, columns=list(columns.values()), use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                cells = {column: _named(row[head], names[column], file, number) for column, head in columns.items()}
                yield number, cells | _embedded(cells["path"], f"{shown_as}/{number}", scratch)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{file} is cut off or is not Parquet ({reason}). Fetch it again; in a Git clone, with `git lfs pull`."
        ) from None


def _columns(file: Path, schema: pa.Schema) -> dict[str, str]:
    """A column of images wins over one of paths, and needs no particular name if it is the only one."""
    images = [field.name for field in schema if _holds_images(field.type)]
    found = {
        column: header[position]
        for header, wanted in [
            (images or schema.names, ("path",)),
            (schema.names, ("domain", "label", "split", *MAYBE_SPLITS)),
        ]
        for column, position in find_columns(file, tuple(header), wanted).items()
    }
    if len(images) == 1 and images[0] not in found.values():
        found["path"] = images[0]
    return found


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _declared_names(schema: pa.Schema, heading: str) -> list[ClassName]:
    with suppress(KeyError, TypeError, ValueError):
        return list(map(ClassName, json.loads(schema.metadata[b"huggingface"])["info"]["features"][heading]["names"]))
    return []


def _named(value: Any, names: list[ClassName], file: Path, number: int) -> Any:
    if not names or not isinstance(value, int) or value == -1:
        return value
    if not 0 <= value < len(names):
        raise UserError(
            f"{where(file, number)}, has the number {value}, and its metadata names only {len(names):,}. "
            "Correct the number or the names."
        )
    return names[value]


def _embedded(image: Any, path: str, scratch: Scratch) -> dict:
    """Nothing if the cell holds a path alone. Stored names repeat from class to class, so the row is part of ours."""
    content, name = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
    if isinstance(content, str) or (content is None and name):
        return {}
    path += f"/{str(name).rpartition('/')[2]}" if name else ""
    return {"path": path, "file": scratch.keep(content if isinstance(content, bytes) else b"", path)}
