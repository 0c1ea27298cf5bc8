"""A folder of the user's own: its lists, and then the folders that no list covers."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ltc_scale.data.sharding.catalogue import SPLIT_NAMES, Catalogue
from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.sources.folders import add_folders
from ltc_scale.data.sharding.sources.lists import ImageList, add_lists, read_list, split_line
from ltc_scale.data.sharding.sources.text_files import on_disk
from ltc_scale.errors import UserError
from ltc_scale.images.finding import find_images, has_image_suffix, list_folder
from ltc_scale.text import name_key, some

_LIST_FOLDERS = {"txt", "list", "lists", "image list", "image lists", "splits"}
_NAMES_OF_NO_DOMAIN = {"", "all", "image", "images", "labels", "list"}
_LIST_NAME = re.compile(rf"(.*?)(?:(?:^|[ _.-])({'|'.join(SPLIT_NAMES)}))?(?:[ _-]list)?\.txt", re.I | re.S)


class _FoundList(NamedTuple):
    path: Path
    domain: str | None
    split: str | None


def add_own_folder(catalogue: Catalogue, root: Path, image_folder: Path | None) -> None:
    found, folders = list(_find_lists(root)), _folder_names(root)
    if not found and len(folders) == 1 and (inside := list(_find_lists(root / folders[0]))):
        root, found = root / folders[0], inside
    if image_folder and not found:
        raise UserError(f"--from goes with a recipe, a CSV or lists, and {root} holds no lists. Leave it out.")
    if not found:
        add_folders(catalogue, disk_files(root, root))
        return

    root = image_folder or root
    with_splits = {domain for _, domain, split in found if split == "train"}
    lists = [_read(each, root) for each in found if each.split or each.domain not in with_splits]
    add_lists(catalogue, lists)
    catalogue.notes.append(f"Read as lists: {some([listed.source.name for listed in lists], 12)}.")
    for folder in _unlisted_folders(root, lists, catalogue):
        add_folders(catalogue, disk_files(root, folder))


def disk_files(root: Path, folder: Path) -> Iterator[DiskFile]:
    """The images under `folder`, with paths that start at `root`."""
    depth = len(root.parts)
    return (DiskFile(root, "/".join(path.parts[depth:])) for path in find_images(folder))


def _folder_names(root: Path) -> list[str]:
    return [name for name, is_folder in list_folder(root) if is_folder]


def _find_lists(root: Path) -> Iterator[_FoundList]:
    folders = _folder_names(root)
    spelling = {name_key(name): name for name in folders}
    for place in (root, *(root / name for name in folders)):
        holds_lists = place == root or name_key(place.name) in _LIST_FOLDERS
        for name, is_folder in list_folder(place):
            if is_folder or not (match := _LIST_NAME.fullmatch(name)):
                continue
            key, split = name_key(match[1]), SPLIT_NAMES[match[2].lower()] if match[2] else None
            if not holds_lists:
                if split and key in ("", name_key(place.name)):
                    yield _FoundList(place / name, place.name, split)
            elif split or (key in spelling and key not in _NAMES_OF_NO_DOMAIN) or _starts_with_images(place / name):
                domain = None if key in _NAMES_OF_NO_DOMAIN else spelling.setdefault(key, match[1])
                yield _FoundList(place / name, domain, split)


def _starts_with_images(text_file: Path) -> bool:
    """Tells a list from a read-me, a licence or a file of class names."""
    with text_file.open(encoding="utf-8", errors="replace") as file:
        lines = [line for line in map(str.strip, file.read(4096).splitlines()) if line and not line.startswith("#")]
    return 2 * sum(has_image_suffix(split_line(line)[0]) for line in lines) > len(lines)


def _read(found: _FoundList, root: Path) -> ImageList:
    paths, labels = read_list(found.path)
    folders = [root, found.path.parent, root / (found.domain or "")]
    return ImageList(found.path, found.domain, found.split or "train", on_disk(paths, found.path, folders), labels)


def _unlisted_folders(root: Path, lists: list[ImageList], catalogue: Catalogue) -> list[Path]:
    files = (file for listed in lists for file in listed.files if isinstance(file, DiskFile))
    starts = {(file.folder, file.path.rpartition("/")[0]) for file in files}
    used = {above for folder, inside in starts for above in (folder / inside / "image").resolve().parents}
    domains = set(map(name_key, catalogue.entries))
    return [
        root / name
        for name in _folder_names(root)
        if name_key(name) not in domains and (root / name).resolve() not in used
    ]
