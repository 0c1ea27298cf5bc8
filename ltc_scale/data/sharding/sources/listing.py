"""What a list or a table says, and how several add up to domains and classes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations, starmap
from pathlib import Path
from typing import TypeGuard

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import DiskFile, ImageFile
from ltc_scale.data.sharding.names import split_named
from ltc_scale.errors import UserError
from ltc_scale.text import name_key, some

FOLDER_AGREEMENT = 0.9
"""A list's folders are its classes if this share of its lines lie in their label's usual folder."""


@dataclass(eq=False)
class Listing:
    source: Path
    domain: str | None
    """None if each path's first folder is its domain."""
    split: str
    files: list[ImageFile] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    is_list: bool = False
    """A list's numbers stand for class folders. A table's labels are names as they are."""
    is_named: bool = False
    """Whether its domain is a guess from its file's name, which a note or a backup may bear as well."""
    variant: str = ""
    """What a list's name has after the split."""
    level: int = 0
    """Which folder of a path counts as its first."""

    def append(self, file: ImageFile, label: str | None, line: int) -> None:
        self.files.append(file)
        self.labels.append(label)
        self.lines.append(line)

    def folders_at(self, level: int) -> Iterable[str]:
        """For each file; empty where its path has no such folder."""
        return ("".join(file.path.split("/")[:-1][level : level + 1]) for file in self.files)


def add_listings(catalogue: Catalogue, listings: list[Listing]) -> None:
    names = _class_names([listing for listing in listings if listing.is_list], catalogue.notes)
    _refuse_renumbered_tables([listing for listing in listings if not listing.is_list])
    catalogue.class_order += [names[number] for number in sorted(names)]
    for listing in listings:
        numbers = {label for label in set(listing.labels) if listing.is_list and _is_number(label)}
        classes = {label: names.get(int(label), str(int(label))) for label in numbers}
        places = _places(listing, catalogue.notes)
        for place, file, label, line in zip(places, listing.files, listing.labels, listing.lines, strict=True):
            catalogue.add(*place, file, classes.get(label or "", label), listing.source, line)


def holds_domains(listings: list[Listing], level: int) -> bool:
    """Whether the paths' folders at this level are domains: unlike class folders, they hold several labels each."""
    pairs = {pair for each in listings for pair in zip(each.folders_at(level), each.labels, strict=True)}
    folders = {folder for folder, _ in pairs}
    return "" not in folders and not any(map(split_named, folders)) and len(pairs) >= 1.5 * len(folders)


def _places(listing: Listing, notes: list[str]) -> list[tuple[str, str]]:
    """Each file's domain and split."""
    if listing.domain:
        return [(listing.domain, listing.split)] * len(listing.files)
    folders = list(listing.folders_at(listing.level))
    if not {"", ".."}.isdisjoint(folders):
        raise UserError(
            f"Neither the name of {listing.source} nor its paths, such as '{listing.files[0].path}', tell the domain. "
            f"Name it DOMAIN, DOMAIN_train or DOMAIN_test, with its suffix {listing.source.suffix}."
        )
    if not all(map(split_named, set(folders))):
        return [(folder, listing.split) for folder in folders]
    if holds_domains([listing], listing.level + 1):
        domains = listing.folders_at(listing.level + 1)
        return [(domain, str(split_named(folder))) for domain, folder in zip(domains, folders, strict=True)]
    notes.append(f"Taken as a domain, though named like a split: {some(sorted(set(folders)))}.")
    return [(folder, "train" if listing.split == split_named(folder) else listing.split) for folder in folders]


def _is_number(label: str | None) -> TypeGuard[str]:
    return label is not None and label.isdecimal()


def _class_names(lists: list[Listing], notes: list[str]) -> dict[int, str]:
    """The folder that each label number stands for. Lists that number the classes differently are refused.

    One number may have unlike folders only where some domain has no class folders, so that numbers must be the link,
    and the lists name at least half of the numbers alike.
    """
    folders = {listing: _folders_by_number(listing) for listing in lists}
    numbered = {each.domain for each in lists if len(set(filter(_is_number, each.labels))) > 1}
    by_number = numbered - {each.domain for each in lists if folders[each]}
    _refuse_disagreement(folders, synonyms=bool(by_number) and all(starmap(_agree, combinations(folders.values(), 2))))
    names: dict[int, dict[str, str]] = {}
    for number, folder in (pair for found in folders.values() for pair in found.items()):
        names.setdefault(number, {}).setdefault(name_key(folder), folder)
    if joined := [" = ".join(alike.values()) for alike in names.values() if len(alike) > 1]:
        notes.append(f"Folders taken as one class, as the lists give them one number: {some(joined, 12)}.")
    return {number: next(iter(alike.values())) for number, alike in names.items()}


def _agree(first: dict[int, str], second: dict[int, str]) -> bool:
    alike = [name_key(first[number]) == name_key(second[number]) for number in first.keys() & second.keys()]
    return 2 * sum(alike) >= len(alike)


def _refuse_renumbered_tables(tables: list[Listing]) -> None:
    """Each domain's table may have been made on its own, by counting its class folders."""
    on_disk = [table for table in tables if isinstance(table.files[0], DiskFile)]
    if len({table.source for table in on_disk}) > 1:
        _refuse_disagreement({table: _folders_by_number(table) for table in on_disk}, synonyms=True)


def _refuse_disagreement(folders: dict[Listing, dict[int, str]], *, synonyms: bool) -> None:
    """A folder has one number. Unless `synonyms`, a number has one folder too."""
    first_use: dict[int | str, tuple[int, str, Path]] = {}
    for listing, found in folders.items():
        for number, folder in found.items():
            keys: list[int | str] = [name_key(folder)] if synonyms else [number, name_key(folder)]
            for key in keys:
                other_number, other_folder, other = first_use.setdefault(key, (number, folder, listing.source))
                if (other_number, name_key(other_folder)) != (number, name_key(folder)):
                    raise UserError(
                        f"The {'lists' if listing.is_list else 'tables'} disagree: '{other_folder}' is {other_number} "
                        f"in {other}, and '{folder}' is {number} in {listing.source}. Number and name the classes "
                        "alike, or write names as labels."
                    )


def _folders_by_number(listing: Listing) -> dict[int, str]:
    """Empty unless the list keeps each class in a folder of its own."""
    lines = Counter(
        (int(label), file.path.rpartition("/")[0].rpartition("/")[2])
        for file, label in zip(listing.files, listing.labels, strict=True)
        if _is_number(label)
    )
    usual = dict(reversed([pair for pair, _ in lines.most_common()]))
    distinct = len(usual) == len({name_key(folder) for folder in usual.values() if folder}) > 1
    return usual if distinct and sum(lines[pair] for pair in usual.items()) >= FOLDER_AGREEMENT * lines.total() else {}
