"""Finding image files, and accounting for those that cannot be read."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image

from ltc_scale.errors import UserError, note
from ltc_scale.images.cleaning import FORMATS
from ltc_scale.text import printable

# Photos that Pillow cannot read are candidates too, so that they are reported and not passed over.
IMAGE_SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
IMAGE_SUFFIXES |= {".heic", ".heif", ".jxl"}
MAX_FOLDER_DEPTH = 32
MAX_WORKERS = 1024
_JUNK_NAMES = {".ds_store", "thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}


def find_images(folder: Path) -> Iterator[Path]:
    """The candidate image files under a folder."""
    return filter(is_candidate, (folder.joinpath(*inside, name) for inside, name in walk(folder)))


def walk(
    folder: Path, inside: tuple[str, ...] = (), ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each file's folders and name, in a fixed order. Links are followed, but not round a loop."""
    real = folder.resolve()
    if real in ancestors:
        return
    if len(ancestors) > MAX_FOLDER_DEPTH:
        raise UserError(f"{folder} is nested more than {MAX_FOLDER_DEPTH} folders deep. Move its images higher up.")
    for name, is_folder in list_folder(folder):
        if is_folder:
            yield from walk(folder / name, (*inside, name), ancestors | {real})
        else:
            yield inside, name


def list_folder(folder: Path) -> list[tuple[str, bool]]:
    """Sorted names, each with whether it is a folder, and no junk."""
    try:
        with os.scandir(folder) as listing:
            # Pipes and devices would block a reader; a dead link stays, to be reported as unreadable.
            children = [
                (child.name, Path(child).is_dir() if child.is_symlink() else child.is_dir())
                for child in listing
                if (child.is_symlink() and not Path(child).exists()) or child.is_file() or child.is_dir()
            ]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from None
    return sorted((name, is_folder) for name, is_folder in children if not is_junk(name, folder=is_folder))


def is_junk(name: str, *, folder: bool = False) -> bool:
    """Whether a file or folder is one that operating systems and tools leave behind."""
    return name.lower() in _JUNK_NAMES or name.startswith("." if folder else "._")


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_candidate(path: Path) -> bool:
    """Whether a file is named like an image, or is one under another name."""
    if has_image_suffix(path.name):
        return True
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


class Spellings:
    """Finds the names on disk that typed ones stand for: those with the same `key`, where there is just one."""

    def __init__(self, key: Callable[[str], str]) -> None:
        self.key, self._names = key, cache(self._names_by_key)

    def as_stored(self, path: Path) -> Path:
        if _exists(path):
            return path
        stored = Path()
        for part in path.parts:
            names = [] if _exists(stored / part) else self._names(stored).get(self.key(part), [])
            stored /= names[0] if len(names) == 1 else part
        return stored

    def _names_by_key(self, folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        with suppress(OSError, UnicodeEncodeError):
            for child in folder.iterdir():
                names.setdefault(self.key(child.name), []).append(child.name)
        return names


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path's raises on a name that is too long


def find_typed(path: Path) -> Path:
    """The file that a typed path means. macOS stores accents apart from their letters, and keyboards join them."""
    return Spellings(printable).as_stored(path)


def list_images(paths: Iterable[Path]) -> list[str]:
    """In the order given, and by name within a folder. A file that is named counts, whatever it holds."""
    files: list[str] = []
    empty = []
    for path in map(find_typed, paths):
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"There is no file or folder {path}. Check the path.")
        found = list(map(str, find_images(path) if path.is_dir() else [path]))
        files += found
        if not found:
            empty.append(str(path))
    if not files:
        raise UserError(f"There are no images in {', '.join(empty)}. Give image files, or folders that hold some.")
    if empty:
        note(f"There are no images in {', '.join(empty)}.")
    return files


def check_options(max_unreadable_percent: float, workers: int | None) -> None:
    if not 0 <= max_unreadable_percent <= 100:
        raise UserError(f"--max-unreadable is {max_unreadable_percent:g}. Give a percentage from 0 to 100.")
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise UserError(f"--workers is {workers}. Give a number from 1 to {MAX_WORKERS:,}.")


def describe_share(unreadable: int, total: int) -> str:
    return f"{unreadable:,} of {total:,} files ({100 * unreadable / total:.3g}%)"


def limit_share(unreadable: int, total: int, max_percent: float, listing: str) -> None:
    if 100 * unreadable > max_percent * total:
        raise UserError(
            f"{describe_share(unreadable, total)} cannot be read, over the limit of {max_percent:g}%. Mend or remove "
            f"them, or run again with --max-unreadable {-(-100 * unreadable // total)} to leave them out:{listing}"
        )
