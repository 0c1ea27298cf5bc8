"""Domains, splits and classes from where files lie: DOMAIN/[images/][train|test/]CLASS/IMAGE."""

from collections import defaultdict
from collections.abc import Iterable

from ltc_scale.data.sharding.catalogue import SPLIT_NAMES, Catalogue
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.errors import UserError
from ltc_scale.text import some

FilesByFolder = dict[tuple[str, ...], list[ImageFile]]
"""Files by the folders that lead to them."""


def add_folders(catalogue: Catalogue, files: Iterable[ImageFile]) -> None:
    layout: FilesByFolder = defaultdict(list)
    for file in files:
        layout[tuple(file.path.split("/")[:-1])].append(file)
    while not catalogue.entries and _is_wrapped(layout):
        layout = _merged(layout)

    domains = _subfolders(layout)
    if domains and all(name.lower() in SPLIT_NAMES for name in domains) and not catalogue.entries:
        raise UserError(
            f"The top folders, {some(domains)}, are splits and not domains. Arrange the images as "
            "DOMAIN/train/CLASS/IMAGE, or list them in a CSV with the columns path, domain, label and split."
        )
    if () in layout:
        catalogue.notes.append(f"In no domain's folder, so left out: {some([file.path for file in layout[()]])}.")
    for domain, inside in domains.items():
        for split, of_split in _splits(_without_images_folder(inside)):
            for folders, found in _without_images_folder(of_split).items():
                for file in found:
                    catalogue.add(domain, split, file, folders[0] if folders else None)


def _subfolders(layout: FilesByFolder) -> dict[str, FilesByFolder]:
    subfolders: dict[str, FilesByFolder] = defaultdict(dict)
    for folders, files in layout.items():
        if folders:
            subfolders[folders[0]][folders[1:]] = files
    return subfolders


def _merged(layout: FilesByFolder) -> FilesByFolder:
    """The layout with its top folders dissolved."""
    merged: FilesByFolder = defaultdict(list)
    for folders, files in layout.items():
        merged[folders[1:]] += files
    return merged


def _is_wrapped(layout: FilesByFolder) -> bool:
    """Whether one folder holds all the domains, as after unpacking an archive, and is not itself a domain."""
    top = list(_subfolders(layout).values())
    if len(top) != 1:
        return False
    inside = _subfolders(top[0])
    if all(name.lower() in SPLIT_NAMES for name in inside):
        return False
    if len(inside) == 1:
        return _is_wrapped(top[0])
    # Classes hold images, where domains, but for a bare target, hold only folders.
    return sum(() not in content for content in inside.values()) * 2 >= len(inside)


def _without_images_folder(layout: FilesByFolder) -> FilesByFolder:
    return _merged(layout) if [name.lower() for name in _subfolders(layout)] == ["images"] else layout


def _splits(layout: FilesByFolder) -> list[tuple[str, FilesByFolder]]:
    """Folders are splits only if all are: DomainNet has a class named 'train'."""
    subfolders = _subfolders(layout)
    if not all(name.lower() in SPLIT_NAMES for name in subfolders):
        return [("train", layout)]
    loose: FilesByFolder = {(): layout.get((), [])}
    return [("train", loose), *((SPLIT_NAMES[name.lower()], inside) for name, inside in subfolders.items())]
