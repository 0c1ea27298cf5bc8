"""The file that a command's `--out` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ltc_scale.data.images import has_image_suffix
from ltc_scale.errors import UserError
from ltc_scale.storage import replacing

STORED_SUFFIXES = (".safetensors", ".json", ".jsonl", ".tar", ".npy")


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Enter this before the work, so that a bad path shows at once. If the block fails, an earlier file stays."""
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is a folder or a device. Give the name of a file.")
    # `--out *.jpg`, with the output's name forgotten, would cost the user a photo.
    if has_image_suffix(path.name) or path.suffix in STORED_SUFFIXES:
        raise UserError(f"--out {path}: this command writes no {path.suffix} file. Give a name as in its --help.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path.resolve()) as file:
        yield file
