"""The image files that a user's paths stand for."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ltc_scale.data.images import find_images
from ltc_scale.errors import UserError


def list_images(paths: Iterable[Path]) -> list[str]:
    """In the order given, and by name within a folder. A file that is named counts, whatever it holds."""
    files: list[str] = []
    empty = []
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"There is no file or folder {path}. Check the path.")
        found = list(map(str, find_images(path) if path.is_dir() else [path]))
        files += found
        if not found:
            empty.append(str(path))
    if not files:
        raise UserError(f"There are no images in {', '.join(empty)}. Give image files, or folders that hold some.")
    if empty:
        print(f"There are no images in {', '.join(empty)}.", file=sys.stderr)
    return files
